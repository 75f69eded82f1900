//! The demo, and flags that must stop the start.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::pair;
use crate::harness::process::{BINARY, Folder, Process, fleet_metrics, run, tool};

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_runs_and_its_suggestions_work() {
    let folder = Folder::default();
    let mut demo = Process::start(Command::new(BINARY).arg("demo").current_dir(folder.path("")));
    demo.logs("Ctrl-C").await;
    let (printed, kubeconfig) = (demo.log(), folder.path("fleet-metrics.kubeconfig"));
    assert!(
        ["web-europe-3", "web-edge-1", "web-asia-1"].iter().all(|pod| printed.contains(pod))
            && printed.contains("120 requests a second"),
        "{printed}"
    );
    assert_eq!(std::fs::metadata(&kubeconfig).unwrap().permissions().mode() & 0o777, 0o600);
    // The README shows the same as the demo prints, and its commands are among those suggested.
    let readme: &str = include_str!("../../README.md");
    let shown: &str = readme.split("```text\n").nth(1).unwrap().split("```").next().unwrap();
    let without_usage = |text: &str| {
        regex::Regex::new(r"\d+(m|Mi)\b|:\d+|[ ]+").unwrap().replace_all(text, "").into_owned()
    };
    assert!(without_usage(&printed).starts_with(&without_usage(shown)), "{printed}");
    let in_readme = readme
        .split("export KUBECONFIG=")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap()
        .lines()
        .skip(1);
    let suggested = printed
        .split("export KUBECONFIG=")
        .nth(1)
        .unwrap()
        .lines()
        .skip(1)
        .take_while(|it| !it.is_empty());
    let commands: Vec<&str> = in_readme.chain(suggested).collect();
    assert!(commands.len() > 7 && printed.contains(" explain /apis/"));
    std::os::unix::fs::symlink(BINARY, folder.path("fleet-metrics")).unwrap();
    std::os::unix::fs::symlink(tool("kubectl"), folder.path("kubectl")).unwrap();
    for line in commands {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", line]).envs([
            ("PATH", &folder.path("")),
            ("HOME", &folder.path("")),
            ("KUBECONFIG", &kubeconfig),
        ]);
        let shown: String = run(&mut shell).await.unwrap();
        assert!(shown.contains("europe"), "{line}: {shown}");
    }
    demo.signal("INT");
    assert!(demo.wait().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_flags_stop_the_start_and_name_the_cause() {
    let folder = Folder::default();
    let members: String = fleet_metrics::sim::kubeconfig(&pair());
    folder.write("members", &members);
    folder.write("config", "apiVersion: fleet-metrics/v1\nrule: []\n");
    for (flag, cause) in [
        ("--audit-policy-file=policy", "--audit-policy-file is not supported"),
        ("--tls_sni_cert_key=a,b", "--tls-sni-cert-key is not supported"),
        ("--tls-cipher-suites=RC4", "not the name of a cipher suite"),
        ("--bind-address=0.0.0.0", "loopback"),
        ("--client-ca-file=ca", "needs --kubeconfig"),
        ("--max-age=10", "expected a duration"),
        ("--config=config", "line 2"),
        ("--member-kubeconfig=absent", "cannot read absent"),
        ("--write-kubeconfig=members", "not written by fleet-metrics"),
    ] {
        let mut command = Command::new(BINARY);
        let printed: String =
            run(command.current_dir(folder.path("")).args(["--member-kubeconfig=members", flag]))
                .await
                .unwrap_err();
        assert!(printed.contains(cause), "{flag}: {printed}");
    }
    assert_eq!(std::fs::read_to_string(folder.path("members")).unwrap(), members);
}

#[tokio::test(flavor = "multi_thread")]
async fn help_opens_with_what_a_newcomer_wants() {
    let (_, help) = fleet_metrics("--help").await;
    let positions =
        ["fleet-metrics demo", "Commands:", "--max-age"].map(|it| help.find(it).unwrap());
    assert!(positions.is_sorted() && positions[0] < 100, "{help}");
}
