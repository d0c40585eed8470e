//! The worker's own config file.

use super::{Site, start, until_metric};
use crate::support::{feature, run};

const FILE: &str = "worker.yaml";
const BY_VENDOR: &str = "sources:\n  pci:\n    deviceLabelFields: [vendor]\n";
const TYPO: &str = "sources:\n  pci:\n    deviceLabelField: [vendor]\n";
const TYPO_ERROR: &str = "worker.yaml:3: sources.pci.deviceLabelField: unknown key; the nearest \
                          real one is sources.pci.deviceLabelFields";

impl Site {
    fn with_config(&self, file: &str) -> tokio::process::Command {
        let mut command = self.command();
        command.arg("--config").arg(self.host.root.join(file));
        command
    }
}

#[tokio::test]
async fn no_bad_edit_writes_a_node_and_each_is_shown_until_it_is_mended() {
    let site = Site::new().await;
    let label = feature("pci-10de.present");
    site.host.write(FILE, BY_VENDOR);
    let worker = start(&mut site.with_config(FILE)).await;
    site.until_label(&label, Some("true")).await;
    until_metric(&worker, "worker_config_error 0").await;
    site.master.idle().await;

    let audit = site.cluster.audit().await;
    let with = |more: &str| format!("{BY_VENDOR}{more}\n");
    for (text, cause) in [
        (TYPO.into(), TYPO_ERROR),
        (with("core: {sleepInterval: soon}"), "expected a duration"),
        (BY_VENDOR.replace("vendor", "vendr"), "the fields are"),
        (with("core: {labelSources: [pic]}"), "core.labelSources"),
        (with("core: {featureSources: [al]}"), "core.featureSources"),
        (with("    deviceClassWhitelist:"), "has no value"),
        (with("    deviceClassWhitelist: [o3]"), "matches no device"),
        (with("  custom: [labelsTemplate: '{{']"), "labelsTemplate"),
        (with("sources: {}"), "is written twice"),
        (format!("{{}}\n---\n{BY_VENDOR}"), "only the first document"),
        (String::new(), "the file is empty"),
    ] {
        site.host.write(FILE, &text);
        site.until_warned(cause).await;
        until_metric(&worker, "worker_config_error 1").await;
    }
    site.remove(FILE);
    site.until_warned("n0: the last good config stays").await;
    site.until_warned("the file is gone").await;
    site.master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);
    let log = worker.log();
    assert_eq!(log.matches(TYPO_ERROR).count(), 1, "{log}");

    site.host.write(FILE, "{}");
    site.until_label(&label, None).await;
    worker.until_logged("reloaded the config").await;
    until_metric(&worker, "worker_config_error 0").await;
    assert!(!site.warnings().await.contains(FILE));
}

#[tokio::test]
async fn a_worker_that_starts_on_a_bad_edit_runs_on_the_last_good_config() {
    let site = Site::new().await;
    let label = feature("pci-10de.present");
    site.host.write(FILE, "{}");
    let mut worker = start(&mut site.with_config(FILE)).await;
    site.host.write(FILE, BY_VENDOR);
    site.until_label(&label, Some("true")).await;
    site.master.idle().await;

    let audit = site.cluster.audit().await;
    for (text, cause) in [
        (Some(TYPO), TYPO_ERROR),
        (Some("sources: ["), "unclosed bracket"),
        (Some("# nothing"), "the file is empty"),
        (None, "the file is gone"),
    ] {
        worker.kill().await;
        match text {
            Some(text) => site.host.write(FILE, text),
            None => site.remove(FILE),
        }
        run(site.with_config(FILE).arg("--oneshot")).await.ok();
        worker = start(&mut site.with_config(FILE)).await;
        site.until_warned(cause).await;
        until_metric(&worker, "worker_config_error 1").await;
    }
    site.master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    site.host.write(FILE, "{}");
    site.until_label(&label, None).await;
    until_metric(&worker, "worker_config_error 0").await;
}

#[tokio::test]
async fn with_no_earlier_config_of_that_path_an_unknown_key_is_a_warning_and_a_bad_file_fatal() {
    let site = Site::new().await;
    site.host.write("other.yaml", BY_VENDOR);
    run(site.with_config("other.yaml").arg("--oneshot"))
        .await
        .ok();
    site.host.write(FILE, "sources: [");
    (run(&mut site.with_config(FILE)).await).fails(1, &["worker.yaml:1"]);

    site.host.write(FILE, TYPO);
    let worker = start(&mut site.with_config(FILE)).await;
    site.until_label(&feature("pci-10de.present"), None).await;
    site.until_warned(TYPO_ERROR).await;
    until_metric(&worker, "worker_config_error 0").await;

    // The key that was there from the start is in the way of no later edit.
    (site.host).write(FILE, &format!("{TYPO}  custom: [labels: {{rack: r1}}]"));
    site.until_label(&feature("rack"), Some("r1")).await;
}

#[tokio::test]
async fn a_stored_config_of_version_1_opens_and_a_damaged_one_is_replaced() {
    const STORED: &str = "var/lib/nodemark/n0/config/worker.json";
    let site = Site::new().await;
    let saved = serde_json::json!({"path": site.host.root.join(FILE), "text": BY_VENDOR});
    (site.host).write(STORED, &format!(r#"{{"version":1,"saved":{saved}}}"#));
    site.host.write(FILE, TYPO);
    let mut worker = start(&mut site.with_config(FILE)).await;
    site.until_label(&feature("pci-10de.present"), Some("true"))
        .await;

    worker.kill().await;
    site.host.write(STORED, "{");
    site.host.write(FILE, "{}");
    let _worker = start(&mut site.with_config(FILE)).await;
    site.until_warned("config/worker.json are ignored").await;
    site.until_label(&feature("pci-10de.present"), None).await;
}
