//! A person's own kubeconfigs, on the command line.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::sim::{self, Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::process::{BINARY, Folder, Process, run, squeeze};
use crate::harness::server::Server;
use crate::harness::{WEB_HITS, pair, shop, simulate};

const ARN: &str = "arn:aws:eks:eu-west-1:1:cluster/prod";

fn config_of(contexts: &[(&str, &Access)]) -> Value {
    serde_json::from_str(&kubeconfig::render(contexts.iter().copied())).unwrap()
}

/// Runs our binary in `folder`, with `KUBECONFIG` set to `list`.
async fn command(folder: &Folder, list: &str, arguments: &str) -> Result<String, String> {
    let mut command = Command::new(BINARY);
    command
        .current_dir(folder.path(""))
        .env("KUBECONFIG", list)
        .env_remove("KUBERNETES_SERVICE_HOST");
    run(command.args(arguments.split_whitespace())).await.map(|text| squeeze(&text))
}

#[tokio::test(flavor = "multi_thread")]
async fn contexts_are_found_and_named_as_a_person_knows_them() {
    let ([a, b], c, folder) = (pair(), simulate("c", shop("c", 5)), Folder::default());
    let mut first: Value = config_of(&[("admin@us", &a.access()), (ARN, &b.access())]);
    (0..2).for_each(|position| first["contexts"][position]["context"]["namespace"] = "shop".into());
    // One file's context may use another's user, whose paths are relative to that other file.
    first["users"].as_array_mut().unwrap().pop();
    std::fs::create_dir(folder.path("more")).unwrap();
    let mut second: Value = config_of(&[("admin@us", &c.access())]);
    second["users"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": ARN, "user": {"tokenFile": "token"}}));
    folder.write("more/token", b.access().token.unwrap());
    folder.write("first", first.to_string());
    folder.write("more/second", second.to_string());
    folder.write("own-a", kubeconfig::render([("default", &a.access())]));
    folder.write("own-b", kubeconfig::render([("default", &b.access())]));
    let all = async |arguments: &str| {
        command(&folder, "absent:first:more/second", &format!("{arguments} --member-timeout=30s"))
            .await
    };

    let nodes: String = all("top nodes --all-contexts --no-headers").await.unwrap();
    let rows: Vec<&str> = nodes.lines().collect();
    assert!(
        rows[0].ends_with("node-a 60m 60Mi 1% 0%") && rows[2].ends_with("node-c 5m 5Mi 0% 0%"),
        "{nodes}"
    );
    assert_eq!(rows[1], format!("{ARN} node-b 40m 40Mi 1% 0%"));
    a.take_log();
    let picked: String = format!("top pods -l app=web --all-contexts --cluster={ARN}");
    assert_eq!(
        all(&format!("{picked} --no-headers")).await.unwrap(),
        format!("{ARN} web-b 40m 40Mi")
    );
    assert!(
        all(&format!("{picked} -o json"))
            .await
            .unwrap()
            .contains("\"arn-aws-eks-eu-west-1-1-cluster-prod-")
    );
    assert_eq!(a.take_log(), [""; 0], "a context that is left out is not contacted");
    assert_eq!(
        all("top pods --all-contexts").await.unwrap(),
        "No metrics found in namespace default.",
        "the namespaces differ"
    );
    assert!(
        all("clusters --all-contexts")
            .await
            .unwrap()
            .contains(&format!("\n{ARN} kubeconfig Ready"))
    );
    assert!(
        all("top nodes --all-contexts --cluster=prod")
            .await
            .unwrap_err()
            .contains(&format!("did you mean {ARN}?"))
    );
    let both: String =
        all("top nodes --member-kubeconfig=own-a --member-kubeconfig=own-b").await.unwrap();
    assert!(both.ends_with("(total) 2 100m 100Mi"), "{both}");

    let mut serve = Command::new(BINARY);
    let serving = Process::start(
        serve
            .current_dir(folder.path(""))
            .env("KUBECONFIG", "first:more/second")
            .arg("--all-contexts"),
    );
    serving.logs("ready").await;
    let through_server =
        async |arguments: &str| command(&folder, "fleet-metrics.kubeconfig", arguments).await;
    assert_eq!(
        through_server(&format!("top nodes --no-headers --cluster={ARN}")).await.unwrap(),
        rows[1]
    );
    assert!(through_server("top nodes --cluster=prod").await.unwrap_err().contains("did you mean"));
    let nested: String = through_server("top nodes --all-contexts").await.unwrap_err();
    assert!(nested.contains("fleet-metrics itself answers there, so exclude it"), "{nested}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_that_reaches_no_server_names_the_flag() {
    let ([a, b], folder) = (pair(), Folder::default());
    folder.write("plain", sim::kubeconfig([&a]));
    folder.write("down", sim::kubeconfig([&b]));
    folder.write("broken", "kind: Config\nusers:\n\t- token: hunter2\n");
    b.fail(Fault::Refuse, Reach::Everything);
    for (list, arguments, cause) in [
        ("plain", "top nodes", "no fleet-metrics answers"),
        ("plain", "top pods", "no fleet-metrics answers"),
        ("plain", "top pods --sort-by cpu-unused", "cannot tell what is unused"),
        ("plain", "clusters", "no fleet-metrics answers"),
        ("down", "clusters", "refused"),
        ("absent", "clusters", "cannot read absent"),
        ("broken", "clusters", "tab"),
        ("plain", "", "this is not a pod"),
    ] {
        let printed: String = command(&folder, list, arguments).await.unwrap_err();
        assert!(
            printed.contains(cause)
                && printed.contains("--all-contexts")
                && !printed.contains("hunter2"),
            "{printed}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_login_is_awaited_once_and_a_hung_context_is_not() {
    let folder = Folder::default();
    let members: [SimMember; 3] = [("a", 60), ("b", 40), ("hung", 1)].map(|(name, load)| {
        let mut world = shop(name, load);
        world.token = Some("issued".to_owned());
        simulate(name, world)
    });
    members[2].fail(Fault::Hang, Reach::Everything);
    let script = "#!/bin/sh\necho >> runs\necho 'Open the login page' >&2\nsleep 14\necho '{\"status\":{\"token\":\"issued\"}}'\n";
    std::fs::set_permissions(folder.write("login", script), std::fs::Permissions::from_mode(0o755))
        .unwrap();
    let mut config: Value = serde_json::from_str(&sim::kubeconfig(&members)).unwrap();
    for user in config["users"].as_array_mut().unwrap() {
        user["user"] = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./login"}});
    }
    folder.write("config", config.to_string());
    let printed: String =
        command(&folder, "config", "top nodes --all-contexts --member-timeout=5s").await.unwrap();
    for expected in [
        "Open the login page",
        "member hung cannot be read (no answer in time), so it is left out",
        "(total) 2 100m",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
    assert_eq!(std::fs::read_to_string(folder.path("runs")).unwrap(), "\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn two_users_of_one_address_are_one_cluster_only_if_they_see_the_same_pods() {
    let ([mut a, mut b], folder) = (["a", "b"].map(|name| shop(name, 60)), Folder::default());
    (a.token, b.token) = (Some(String::new()), Some(String::new()));
    (a.allowed_namespaces, b.allowed_namespaces) =
        (Some(vec!["shop".to_owned()]), Some(vec!["shop".to_owned()]));
    let (a, b) = (simulate("a", a), simulate("b", b));
    // As with Teleport, the address is the same and the credentials choose the cluster.
    a.route_token("for-b", &b);
    let user = |token: &str| Access { token: Some(token.to_owned()), ..a.access() };
    let contexts =
        [("admin", user("admin")), ("developer", user("developer")), ("other", user("for-b"))];
    folder.write(
        "members",
        kubeconfig::render(contexts.iter().map(|(name, access)| (*name, access))),
    );
    let top =
        "top pods -n shop -l app=web --no-headers --member-kubeconfig=members --member-timeout=30s";
    assert_eq!(
        command(&folder, "", top).await.unwrap(),
        "admin web-a 60m 60Mi\nother web-b 60m 60Mi"
    );
    let server = Server::standalone_in(folder, "").await;
    assert_eq!(server.brief(WEB_HITS).await, "web=120");
    assert_eq!(server.get("/version/").await.json()["major"], "1");
}
