//! The help, and flags that must stop the start.

use std::process::Command;

use crate::harness::pair;
use crate::harness::process::{BINARY, Folder, fleet_metrics, run};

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
