//! Keeps the metrics in `docs/reference.md` in step with what the real programs serve.
//! `src/cli/reference` does the same for the rest of the page.

use std::{collections::BTreeSet, env, fs};

use crate::{
    fake_nvml::{FakeNvml, Machine},
    support::{Cluster, Host, Master, Process, ROOT, RawWorker, http_get, until},
};

const INTRODUCTION: &str = "## Metrics

Master and worker serve these at `/metrics` on `--http-listen`. One that has labels appears with its
first series. None has a label per node.
";

/// A table of the metrics on `page` that start with `prefix`.
fn section(title: &str, prefix: &str, page: &str) -> String {
    let mut rows = BTreeSet::new();
    for family in page.split("# HELP ").skip(1) {
        let mut lines = family.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let series = lines.filter_map(|line| line.split_once('{')?.1.rsplit_once('}'));
        let pairs = series.flat_map(|(pairs, _)| pairs.split("\","));
        let labels = pairs.filter_map(|pair| Some(pair.split_once('=')?.0));
        let labels = labels
            .filter(|&label| label != "le")
            .map(|it| format!("`{it}`"));
        let labels = Vec::from_iter(labels.collect::<BTreeSet<_>>()).join(", ");
        let name = name.strip_prefix(prefix).unwrap();
        let suffix = if kind == "counter" { "_total" } else { "" };
        let help = help.trim_end_matches('.').replace('|', "\\|");
        rows.insert(format!(
            "| `{name}{suffix}` | {kind} | {labels} | {help} |\n"
        ));
    }
    format!(
        "\n### {title}\n\nEach name starts with `{prefix}`.\n\n\
         | Metric | Type | Labels | Meaning |\n|---|---|---|---|\n{}",
        String::from_iter(rows)
    )
}

/// A metric with labels is served only after its first event, so this test causes one of each.
#[tokio::test]
async fn the_reference_has_every_metric() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.write_features("allowed\nkubernetes.io/denied");
    host.write("dev/sdb", "");
    let links = host.root.join("dev/disk/by-id");
    fs::create_dir_all(&links).unwrap();
    std::os::unix::fs::symlink("../../sdb", links.join("virtio-vol-abcde")).unwrap();
    let mut nvml = FakeNvml::install(&host.root, Machine::a100s(1));
    let worker = Process::start(host.command(&master).args([
        "--http-listen=127.0.0.1:0",
        "--plugins=nvidia,volumes",
        "--topology",
    ]));
    let port = worker.port("--http-listen").await;
    let unauthenticated = RawWorker::connect(master.channel().await, "n0", "").await;
    assert!(unauthenticated.is_err());

    let mut served = String::new();
    until("each metric with labels has a series", async || {
        nvml.xid(0, 13);
        served = [
            INTRODUCTION,
            &section(
                "Master",
                "nodemark_master_",
                &master.http("/metrics").await.1,
            ),
            &section(
                "Worker",
                "nodemark_worker_",
                &http_get(port, "/metrics").await.1,
            ),
        ]
        .concat();
        let late = [
            "reports_total",
            "writes_total",
            "items_dropped_total",
            "topology_reports_total",
            "topology_scans_total",
            "plugin_allocations_total",
            "gpu_healthy",
            "gpu_xids_total",
        ];
        late.iter()
            .all(|name| served.contains(&format!("`{name}`")))
    })
    .await;

    let path = format!("{ROOT}/docs/reference.md");
    let page = fs::read_to_string(&path).unwrap();
    let (rest, found) = page.split_at(page.find("## Metrics\n").unwrap());
    if env::var_os("NODEMARK_REWRITE_DOCS").is_some() {
        fs::write(&path, [rest, &served].concat()).unwrap();
    } else {
        let difference = served.lines().zip(found.lines()).find(|(a, b)| a != b);
        assert!(
            served == found,
            "run `NODEMARK_REWRITE_DOCS=1 scripts/test reference`: {difference:#?}"
        );
    }
}
