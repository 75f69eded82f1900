//! The demo, against which every command that a newcomer is shown has to work.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::harness::eventually;
use crate::harness::process::{BINARY, Folder, Process, fleet_metrics, run, squeeze, tool};

const README: &str = include_str!("../../README.md");

/// A part of each command, and what it has to print.
const OUTCOMES: [(&str, &[&str]); 9] = [
    ("kubectl top pods", &["db-0", "cache-", "web-"]),
    (
        "autoscalers -A",
        &[
            "hpa/web Object Namespace/shop fleet-total:cpu-utilization 60%",
            "hpa/checkout",
            "hpa/worker",
        ],
    ),
    ("explain hpa/web", &["asia fresh", "europe fresh", "us fresh", "Answer:"]),
    (
        "--sort-by cpu-unused",
        &["MEMORY-UNUSED\nbatch Deployment/reports 2", "StatefulSet/db 2", "Deployment/web"],
    ),
    ("--by label:team", &["\ndata ", "\npayments ", "\nstorefront "]),
    ("--all-contexts", &["demo-europe shop db-0", "demo-us batch reports-"]),
    ("--dry-run", &["kind: APIService", "IMAGE"]),
    (
        "metrics metrics",
        &[
            "MEMBERS\nqueue_length (external) max - europe,us\nrequests_per_second ",
            "pods mean - asia,edge,europe,us",
        ],
    ),
    ("metrics clusters", &["asia demo Ready", "agent", "metrics(scraped)"]),
];

fn lines_after<'a>(text: &'a str, heading: &str) -> impl Iterator<Item = &'a str> {
    text.split(heading).nth(1).unwrap().lines().skip(1).take_while(|line| !line.is_empty())
}

#[tokio::test(flavor = "multi_thread")]
async fn every_command_that_a_newcomer_is_shown_works() {
    let folder = Folder::default();
    let start = async || {
        let demo = Process::start(Command::new(BINARY).arg("demo").current_dir(folder.path("")));
        demo.logs("Ctrl-C").await;
        demo
    };
    // The second run replaces the kubeconfig of the first.
    drop(start().await);
    let (mut demo, kubeconfig) = (start().await, folder.path("fleet-metrics.kubeconfig"));
    assert_eq!(std::fs::metadata(&kubeconfig).unwrap().permissions().mode() & 0o777, 0o600);
    symlink(BINARY, folder.path("fleet-metrics")).unwrap();
    symlink(tool("kubectl"), folder.path("kubectl")).unwrap();
    let shell = async |line: &str| {
        let (mut shell, home) = (Command::new("/bin/sh"), folder.path(""));
        shell.args(["-c", line]).envs([
            ("PATH", &home),
            ("HOME", &home),
            ("KUBECONFIG", &kubeconfig),
        ]);
        squeeze(&run(&mut shell).await.unwrap())
    };

    let (printed, help) = (demo.log(), run(Command::new(BINARY).arg("--help")).await.unwrap());
    let in_readme =
        README.split("```sh\n").skip(1).flat_map(|it| it.split("```").next().unwrap().lines());
    let all = in_readme
        .chain(lines_after(&help, "Start here:"))
        .chain(lines_after(&printed, "export KUBECONFIG="));
    // These build the program, or are what the tests here have done already.
    let is_setup = |line: &&str| {
        ["cargo ", "make ", "export ", "fleet-metrics demo"].iter().any(|it| line.starts_with(it))
    };
    let commands: Vec<&str> =
        all.map(|it| it.trim().split("  ").next().unwrap()).filter(|it| !is_setup(it)).collect();
    assert!(commands.len() > 15, "{commands:?}");
    for line in commands {
        let (_, expected) = OUTCOMES.iter().find(|it| line.contains(it.0)).expect(line);
        let shown: String = shell(line).await;
        assert!(expected.iter().all(|it| shown.contains(it)), "{line}: {shown}");
    }

    assert_eq!(
        shell("fleet-metrics status").await,
        "enabled\nserver: standalone, with no control plane"
    );
    assert_eq!(
        shell("fleet-metrics autoscalers").await,
        "No autoscalers found in namespace default."
    );

    let count = async || {
        shell("kubectl top pods -n shop -l app=web --no-headers").await.matches("web-").count()
    };
    let first: usize = count().await;
    eventually("the autoscaler follows the load", true, async || count().await != first).await;
    demo.signal("INT");
    assert!(demo.wait().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_readme_shows_what_the_outage_prints() {
    let shown: &str = README.split("```text\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(fleet_metrics("demo --outage").await, (0, squeeze(shown)));
    assert!(shown.ends_with(": 0 with fleet-metrics, 9 with a plain sum.\n"));
}
