//! JSON, YAML, protobuf, tables, metadata and compression.

use std::io::Read;

use fleet_metrics::model::protobuf::{Fields, MEDIA_TYPE, open_envelope};
use fleet_metrics::sim::world::{Workload, World};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::harness::server::Server;
use crate::harness::{METRICS, WEB_HITS, WEB_PODS, pair, pause, simulate};

/// Leaves out the one field that differs between two answers.
fn without_creation_times(mut list: Value) -> Value {
    for item in list["items"].as_array_mut().into_iter().flatten() {
        item.pointer_mut("/metadata/creationTimestamp").map(Value::take);
    }
    list
}

#[tokio::test(flavor = "multi_thread")]
async fn every_form_carries_the_same_answer() {
    let members = pair();
    let server = Server::standalone(&members, "--max-age=5m").await;
    let get =
        async |path: &str, accept: &str| server.caller.get_with(path, &[("accept", accept)]).await;
    let (named, empty) =
        (format!("{METRICS}/nodes/node-a"), format!("{METRICS}/namespaces/empty/pods"));
    for path in [WEB_PODS, WEB_HITS, &empty, METRICS, "/apis", "/apis/absent"] {
        let (json, yaml) = (server.get(path).await.json(), get(path, "application/yaml").await);
        assert_eq!(yaml.header("content-type"), "application/yaml");
        assert_eq!(
            without_creation_times(serde_saphyr::from_str(&yaml.text()).unwrap()),
            without_creation_times(json.clone())
        );
        assert_eq!(open_envelope(&get(path, MEDIA_TYPE).await.body).unwrap().0, json["kind"]);
    }
    for path in [WEB_PODS, "/version", "/apis/absent"] {
        let (whole, head) =
            (server.get(path).await, server.caller.send("HEAD", path, &[], String::new()).await);
        assert_eq!((head.code, head.body.len()), (whole.code, 0));
        assert_eq!(head.header("content-length"), whole.body.len().to_string());
    }
    let shaped = |kind: &str| format!("application/json;as={kind};g=meta.k8s.io;v=v1");
    let table: Value = get(WEB_PODS, &shaped("Table")).await.json();
    assert_eq!(table["rows"][1]["cells"], json!(["web-b", "40m", "40Mi", "15s", "b"]));
    assert_eq!(table["rows"][1]["object"]["kind"], "PartialObjectMetadata");
    assert_eq!(
        get(&format!("{named}?includeObject=Object"), &shaped("Table")).await.json()["rows"][0]["object"]
            ["window"],
        "15s"
    );
    assert_eq!(get(&format!("{named}?includeObject=All"), &shaped("Table")).await.brief(), "400");
    let list: Value = get(WEB_PODS, &shaped("PartialObjectMetadataList")).await.json();
    assert_eq!(
        json!([list["kind"], list["items"][0]["containers"]]),
        json!(["PartialObjectMetadataList", null])
    );
    assert_eq!(
        get(&named, &shaped("PartialObjectMetadata")).await.json()["apiVersion"],
        "meta.k8s.io/v1"
    );
    for (path, accept) in [
        (WEB_PODS, shaped("PartialObjectMetadata")),
        (WEB_HITS, shaped("Table")),
        (WEB_PODS, "text/html".into()),
    ] {
        assert_eq!(get(path, &accept).await.brief(), "406");
    }
    assert!(server.get(&format!("{WEB_PODS}&pretty=true")).await.text().contains("\n  \"items\""));
    assert_eq!(
        server.caller.get_with(WEB_PODS, &[("audit-id", "7")]).await.header("audit-id"),
        "7"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_list_streams_whole_and_compressed() {
    let members = ["a", "b"].map(|name| {
        let mut world = World::default();
        (0..3_000).for_each(|number| {
            world.put_pod(
                &format!("n{}", number % 7),
                &format!("p{number}"),
                Workload::new(&[("app", name)], 1, 1),
            )
        });
        simulate(name, world)
    });
    let server = Server::standalone(&members, "--max-age=5m --member-timeout=30s").await;
    let path: String = format!("{METRICS}/pods");
    let plain: Value = without_creation_times(server.get(&path).await.json());
    let key = |item: &Value| {
        ["namespace", "name"].map(|field| item["metadata"][field].as_str().unwrap().to_owned())
    };
    let keys: Vec<[String; 2]> = plain["items"].as_array().unwrap().iter().map(key).collect();
    assert!(keys.len() == 6_000 && keys.is_sorted());

    let gzip = [("accept-encoding", "gzip")];
    let (compressed, mut text) = (server.caller.get_with(&path, &gzip).await, String::new());
    flate2::read::GzDecoder::new(&compressed.body[..]).read_to_string(&mut text).unwrap();
    assert_eq!(without_creation_times(serde_json::from_str(&text).unwrap()), plain);
    assert_eq!(server.caller.get_with(WEB_PODS, &gzip).await.header("content-encoding"), "");

    // Several answers together are more than the connection buffers, so some have to wait.
    let reader = server.caller.with_token(server.caller.access.token.as_ref().unwrap());
    let request =
        || reader.client.send(http::Request::get(&path).body(Default::default()).unwrap());
    let unread = join_all((0..8).map(|_| request())).await;
    pause(15_000).await;
    assert_eq!(server.brief(&format!("{METRICS}/nodes")).await, "");
    let bodies =
        join_all(unread.into_iter().map(|response| response.unwrap().into_body().collect())).await;
    assert!(
        bodies.iter().any(Result::is_err),
        "a reader that has stopped is cut off, with an error"
    );

    let binary = server.caller.get_with(&path, &[("accept", MEDIA_TYPE)]).await;
    assert_eq!(Fields(open_envelope(&binary.body).unwrap().1).count(), 6_001);
    assert_eq!(server.kubectl("top pods -A --no-headers").await.unwrap().lines().count(), 6_000);
}
