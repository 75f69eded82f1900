//! Stand-ins for managed stores and their token services, all on loopback.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::{digest, hmac};
use axum::Router;
use fleet_metrics::client::tls::{PROVIDER, certified_key};
use fleet_metrics::model::text::hex;
use fleet_metrics::pki::{Authority, YEAR};
use fleet_metrics::sim;
use http::{HeaderMap, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::harness::database::{config, listen, without_apis};
use crate::harness::process::Folder;
use crate::harness::server::Server;
use crate::harness::{WEB_HITS, eventually, pair, pause};

/// The example key of Amazon's published test suite.
const AMAZON_SECRET: &str = "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const TOKEN_LIFE: Duration = Duration::from_secs(20);

fn fields(text: &str) -> BTreeMap<String, String> {
    form_urlencoded::parse(text.as_bytes()).into_owned().collect()
}

/// Of a GET. `scope` is `DATE/REGION/SERVICE/aws4_request`, and `headers` are sorted.
fn amazon_signature(uri: &Uri, headers: &[(&str, &str)], scope: &str) -> String {
    let sha = |text: &str| hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref());
    let mac = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
    let query = fields(uri.query().unwrap_or_default());
    let query: Vec<String> =
        query.iter().map(|(key, it)| format!("{}={}", encode(key), encode(it))).collect();
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let names: Vec<&str> = headers.iter().map(|(name, _)| *name).collect();
    let request = format!(
        "GET\n{}\n{}\n{lines}\n{}\n{}",
        uri.path(),
        query.join("&"),
        names.join(";"),
        sha("")
    );
    let time: &str = headers.iter().find(|(name, _)| *name == "x-amz-date").unwrap().1;
    let key: Vec<u8> = scope.split('/').fold(format!("AWS4{AMAZON_SECRET}").into_bytes(), mac);
    hex(&mac(key, &format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha(&request))))
}

#[test]
fn the_stand_in_for_amazon_agrees_with_the_published_vectors() {
    let headers = [("host", "example.amazonaws.com"), ("x-amz-date", "20150830T123600Z")];
    for (path, expected) in [
        ("/", "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"),
        (
            "/?Param2=value2&Param1=value1",
            "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500",
        ),
    ] {
        let scope: &str = "20150830/us-east-1/service/aws4_request";
        assert_eq!(amazon_signature(&path.parse().unwrap(), &headers, scope), expected);
    }
}

fn is_signed_for_amazon(uri: &Uri, headers: &HeaderMap) -> Option<bool> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let rest: &str =
        header("authorization")?.strip_prefix("AWS4-HMAC-SHA256 Credential=ROLEKEY/")?;
    let (scope, rest) = rest.split_once(", SignedHeaders=")?;
    let (names, signature) = rest.split_once(", Signature=")?;
    let signed: Option<Vec<(&str, &str)>> =
        names.split(';').map(|it| Some((it, header(it)?))).collect();
    Some(
        scope.ends_with("/eu-west-1/aps/aws4_request")
            && header("x-amz-security-token")? == "hunter-session"
            && signature == amazon_signature(uri, &signed?, scope),
    )
}

/// It wants a client certificate of the same authority.
fn mutual_tls(authority: &Authority) -> Arc<rustls::ServerConfig> {
    let (identity, mut roots) =
        (authority.serving(&["127.0.0.1"], YEAR).unwrap(), rustls::RootCertStore::empty());
    roots.add(CertificateDer::from_pem_slice(authority.certificate.as_bytes()).unwrap()).unwrap();
    let key = certified_key(identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), PROVIDER.clone());
    let builder = rustls::ServerConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let builder = builder.with_client_cert_verifier(verifier.build().unwrap());
    builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(key))).into()
}

/// The value 7 for the query `hits` in each of `sites`, and nothing for any other.
fn result(uri: &Uri, sites: &[&str]) -> Value {
    let is_for_hits: bool = fields(uri.query().unwrap())["query"].starts_with("hits");
    let point = |site: &&str| json!({"metric": {"site": site, "namespace": "shop", "service": "web"}, "value": [1, "7"]});
    let points: Value = sites.iter().filter(|_| is_for_hits).map(point).collect();
    json!({"status": "success", "data": {"resultType": "vector", "result": points}})
}

/// The tokens that were given out, each with the time.
type Tokens = Arc<Mutex<BTreeMap<String, Instant>>>;

async fn token_service(tokens: Tokens) -> String {
    let answer = move |uri: Uri, headers: HeaderMap, body: String| {
        let (form, query) = (fields(&body), fields(uri.query().unwrap_or_default()));
        let has =
            |key: &str, value: &str| form.get(key).or(query.get(key)).is_some_and(|it| it == value);
        let is_client: bool = has("grant_type", "client_credentials") && has("client_id", "me");
        let issue = |way: &str| {
            let token: String = format!("hunter-{way}-{}", tokens.lock().len());
            tokens.lock().insert(format!("Bearer {token}"), Instant::now());
            let life: u64 = if way == "google" { 3_600 } else { TOKEN_LIFE.as_secs() };
            Ok(json!({"access_token": token, "expires_in": life, "token_type": "Bearer"})
                .to_string())
        };
        std::future::ready(match uri.path() {
            "/token" if is_client && has("client_secret", "hunter&2") && has("scope", "a b") => {
                issue("oauth")
            }
            "/tenant/oauth2/v2.0/token"
                if is_client
                    && has("client_assertion", "hunter-pod")
                    && has("scope", "https://prometheus.monitor.azure.com/.default") =>
            {
                issue("azure")
            }
            "/computeMetadata/v1/instance/service-accounts/default/token"
                if headers["metadata-flavor"] == "Google"
                    && has("scopes", "https://www.googleapis.com/auth/monitoring.read") =>
            {
                issue("google")
            }
            "/" if has("Action", "AssumeRoleWithWebIdentity")
                && has("WebIdentityToken", "hunter-pod") =>
            {
                Ok(format!(
                    "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>ROLEKEY</AccessKeyId><SecretAccessKey>{AMAZON_SECRET}</SecretAccessKey><SessionToken>hunter-session</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
                ))
            }
            _ => Err((
                StatusCode::BAD_REQUEST,
                json!({"error": "invalid_client", "error_description": body}).to_string(),
            )),
        })
    };
    // Our own listener drops request bodies.
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, router) = (socket.local_addr().unwrap(), Router::new().fallback(answer));
    let service = hyper::service::service_fn(move |request| router.clone().oneshot(request));
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            let builder = hyper::server::conn::http1::Builder::new();
            tokio::spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    address.to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_login_works_and_a_renewal_disturbs_no_answer() {
    let (authority, folder) = (Authority::new("store").unwrap(), Folder::default());
    let (tokens, used): (Tokens, Arc<Mutex<BTreeSet<String>>>) = Default::default();
    let (issuer, log) = (token_service(tokens.clone()).await, used.clone());
    let answer = move |uri: Uri, headers: HeaderMap| {
        let given: &str = headers.get("authorization").map_or("", |it| it.to_str().unwrap());
        let is_allowed: bool = match uri.path().split('/').nth(1).unwrap() {
            "basic" => given == "Basic bWU6aHVudGVyJjI=",
            "token" => given.starts_with("Bearer hunter") && headers["x-scope-orgid"] == "fleet",
            "amazon" => is_signed_for_amazon(&uri, &headers) == Some(true),
            way => {
                given.contains(way)
                    && tokens
                        .lock()
                        .get(given)
                        .is_some_and(|at| way == "google" || at.elapsed() < TOKEN_LIFE)
            }
        };
        log.lock().insert(given.to_owned());
        // Google's store knows no other parameters.
        let is_known: bool =
            fields(uri.query().unwrap()).keys().all(|it| it == "query" || it == "time");
        std::future::ready(match (is_allowed, is_known) {
            (true, true) => Ok(result(&uri, &[""]).to_string()),
            (true, false) => Err(StatusCode::BAD_REQUEST),
            _ => Err(StatusCode::UNAUTHORIZED),
        })
    };
    let port: u16 = listen(Router::new().fallback(answer), Some(mutual_tls(&authority))).await;
    let client = authority.client("me", None, YEAR).unwrap();
    for (name, content) in [
        ("ca", &*authority.certificate),
        ("crt", &client.certificate),
        ("key", &client.key),
        ("secret", "hunter&2\r\n"),
        ("token", "hunter2\n"),
        ("pod", "hunter-pod"),
    ] {
        folder.write(name, content);
    }
    let ways = [
        ("basic", json!({"username": "me", "passwordFile": "secret"})),
        ("token", json!({"tokenFile": "token", "headers": {"X-Scope-OrgID": "fleet"}})),
        (
            "oauth",
            json!({"oauth2": {"tokenUrl": format!("http://{issuer}/token"), "clientId": "me", "clientSecretFile": "secret", "scopes": ["a", "b"]}}),
        ),
        ("azure", json!({"azure": null})),
        ("google", json!({"google": {}})),
        ("amazon", json!({"sigv4": {"region": "eu-west-1"}})),
    ];
    let members = ways.each_ref().map(|(name, _)| without_apis(name, 1));
    let entries = ways.map(|(name, mut entry)| {
        let Value::Object(common) = json!({
            "members": [name], "url": format!("https://127.0.0.1:{port}/{name}"), "caFile": "ca", "certFile": "crt", "keyFile": "key",
            "queries": [{"name": "hits", "query": "hits{a=~'b+ c|[é/%]*'}"}],
        }) else { unreachable!() };
        entry.as_object_mut().unwrap().extend(common);
        entry
    });
    folder.write("members", sim::kubeconfig(&members));
    folder.write(
        "config",
        json!({"apiVersion": "fleet-metrics/v1", "prometheus": entries}).to_string(),
    );
    let (url, pod, home) = (format!("http://{issuer}"), folder.path("pod"), folder.path(""));
    let variables = [
        ("HOME", &*home),
        ("AZURE_AUTHORITY_HOST", &url),
        ("AZURE_TENANT_ID", "tenant"),
        ("AZURE_CLIENT_ID", "me"),
        ("AZURE_FEDERATED_TOKEN_FILE", &pod),
        ("GCE_METADATA_HOST", &issuer),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_ENDPOINT_URL_STS", &url),
        ("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/reader"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &pod),
    ];
    let server = Server::standalone_with(folder, "--config=config --max-age=1s", &variables).await;
    server.folder.write("token", "hunter3");
    eventually("the logins are renewed", [2, 2, 1], async || {
        let answer = server.get(WEB_HITS).await;
        assert_eq!(answer.brief(), "web=42", "{answer:?}");
        ["oauth", "azure", "hunter3"]
            .map(|it| used.lock().iter().filter(|given| given.contains(it)).count().min(2))
    })
    .await;

    server.folder.write("secret", "hunter-wrong");
    server.settles(WEB_HITS, "web=42 !").await;
    server.process.logs("the token URL answers 400 Bad Request with invalid_client").await;
    assert!(!(server.process.log() + &server.get(WEB_HITS).await.warnings()).contains("hunter"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_store_is_asked_once_for_all_members_and_gives_whole_answers() {
    let (requests, is_partial): (Arc<Mutex<usize>>, Arc<Mutex<bool>>) = Default::default();
    let (count, flag) = (requests.clone(), is_partial.clone());
    let answer = move |uri: Uri| {
        let mut reply: Value = result(&uri, &["a", "c", "d"]);
        *count.lock() += usize::from(uri.query() == Some("query=hits"));
        reply["isPartial"] = (*flag.lock()).into();
        async move {
            pause(3_000).await;
            reply.to_string()
        }
    };
    let (port, folder) = (listen(Router::new().fallback(answer), None).await, Folder::default());
    let ([a, _], c, d) = (pair(), without_apis("c", 1), without_apis("d", 1));
    folder.write("members", sim::kubeconfig([&a, &c, &d]));
    let queries = json!([{"name": "hits", "query": "hits"}]);
    folder.write("config", config(json!({"url": format!("http://127.0.0.1:{port}"), "clusterLabel": "site", "queries": queries})));
    let server = Server::standalone_in(folder, "--config=config --member-timeout=2s").await;
    // Member a has an adapter with this metric, which comes first.
    server.settles(WEB_HITS, "web=74").await;
    let before: usize = *requests.lock();
    for _ in 0..2 {
        pause(15_000).await;
        assert_eq!(server.brief(WEB_HITS).await, "web=74");
    }
    assert!(*requests.lock() - before <= 12, "{requests:?}");

    *is_partial.lock() = true;
    eventually("a partial reply is a failure", true, async || {
        let answer = server.get(WEB_HITS).await;
        assert_eq!(answer.numbers(), [74.0]);
        answer.warnings().contains("Prometheus says that it is partial")
    })
    .await;
}
