//! `--extra-custom-dir`, where the chart mounts ConfigMaps of custom rules.

use super::{Fixture, start};
use crate::support::run;

const ON_HOST: &str = "etc/kubernetes/node-feature-discovery/custom.d/team/rules";
/// It has the same name in its folder as [`ON_HOST`].
const MOUNTED: &str = "mounted/team/rules";

#[tokio::test]
async fn its_rules_run_after_the_hosts_and_keep_their_own_last_good_text() {
    let fixture = Fixture::new().await;
    let rules = |name| format!("- {{name: r, labels: {{a.io/{name}: x, a.io/last: {name}}}}}\n");
    fixture.host.write(ON_HOST, &rules("host"));
    fixture.host.write(MOUNTED, &rules("mounted"));
    let command = || {
        let mut command = fixture.command();
        command.env(
            "NODEMARK_EXTRA_CUSTOM_DIR",
            fixture.host.root.join("mounted"),
        );
        command
    };
    run(command().arg("--oneshot")).await.ok();
    fixture.until_label("a.io/host", Some("x")).await;
    fixture.until_label("a.io/last", Some("mounted")).await;

    fixture.host.write(MOUNTED, "- name: [");
    let _worker = start(&mut command()).await;
    fixture.until_warned("keeps what it last gave").await;
    assert_eq!(fixture.label("a.io/last").await.as_deref(), Some("mounted"));

    fixture.remove(MOUNTED);
    fixture.until_label("a.io/mounted", None).await;
    fixture.until_label("a.io/last", Some("host")).await;
}
