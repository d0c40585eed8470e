//! Formats the master's replies as text. Whatever a worker or a user wrote is escaped here.

use std::fmt::Display;

use serde::Serialize;

use crate::{
    api::{topology::TopologyContent, v1},
    cli::output::table,
    features::{Attributes, FeatureSet, Features, FeaturesSpec},
    text,
};

/// A set with more elements than this is shown by its size: a kernel config has thousands.
const MAX_SHOWN_ELEMENTS: usize = 200;

fn pool(status: &v1::Status) -> String {
    let mut pool = match (status.paused, status.ready) {
        (true, _) => "paused",
        (false, true) => "running",
        (false, false) => "loading",
    }
    .to_owned();
    if status.pause_allows_new_nodes {
        pool += " (new nodes are still labelled)";
    }
    for (prefix, part) in [
        (" since ", &status.paused_since),
        (" until ", &status.paused_until),
        (" by ", &status.paused_by),
        (": ", &status.pause_reason),
    ] {
        if !part.is_empty() {
            pool.extend([prefix, part]);
        }
    }
    pool
}

/// The rows of the status that are shown only when they apply.
fn optional_rows(status: &v1::Status) -> Vec<(&'static str, String)> {
    let mut rows = Vec::new();
    if status.shadow {
        let (differing, nodes) = (status.shadow_differences, status.nodes);
        let line = format!("nothing is written; {differing} of {nodes} nodes would change");
        rows.push(("Shadow", line));
    }
    if status.unhealthy_devices > 0 || status.cordoned_gpus > 0 {
        let (unhealthy, cordoned) = (status.unhealthy_devices, status.cordoned_gpus);
        rows.push((
            "GPUs",
            format!("{unhealthy} unhealthy, {cordoned} cordoned"),
        ));
    }
    if status.unhealthy_ports > 0 {
        rows.push((
            "RDMA ports",
            format!("{} unhealthy", status.unhealthy_ports),
        ));
    }
    for outage in &status.outages {
        let (nodes, names) = (outage.nodes, outage.names.join(", "));
        let (state, seconds) = (&outage.state, outage.oldest_seconds);
        let line = format!("{nodes} {state}, for up to {seconds} s, such as {names}");
        rows.push(("Outage", line));
    }
    for wait in &status.startup {
        let line = format!(
            "{} waiting for {}, for up to {} s, such as {}",
            wait.nodes,
            wait.waiting_for,
            wait.oldest_seconds,
            wait.names.join(", ")
        );
        rows.push(("Starting", line));
    }
    rows
}

pub fn approval(reply: &v1::ApproveResponse) -> String {
    let lines = (reply.approved.iter()).map(|key| format!("Approved {}", text::escape(key)));
    let lines: Vec<_> = lines.collect();
    match reply.nodes {
        _ if lines.is_empty() => {
            "The brake holds nothing. To approve objects that were deleted with their CRD, give that CRD's name.".into()
        }
        0 => lines.join("\n"),
        nodes => format!("{}\nNodes queued: {nodes}", lines.join("\n")),
    }
}

pub fn status(status: &v1::Status) -> String {
    let rate = match status.max_qps {
        0 => "no limit on writes".into(),
        rate => format!("at most {rate} writes a second"),
    };
    let rows = [
        ("Pool", pool(status)),
        ("Updaters", format!("{}, {rate}", status.parallelism)),
        (
            "Queue",
            format!(
                "{} queued, {} updating, {} failed",
                status.queued, status.updating, status.failed
            ),
        ),
        (
            "Nodes",
            format!(
                "{}: {} connected, {} silent",
                status.nodes, status.connected, status.silent
            ),
        ),
    ];
    let version = ("Version", status.version.clone());
    let rows = rows
        .into_iter()
        .chain(optional_rows(status))
        .chain([version]);
    fields(rows) + &section("Warnings", status.warnings.iter().cloned())
}

pub fn nodes(nodes: &[v1::NodeSummary]) -> String {
    let header = ["NAME", "STATE", "WORKER", "LABELS", "REPORTED", "ERROR"].map(String::from);
    let rows = nodes.iter().cloned().map(|node| {
        let reported = if node.reported_at.is_empty() {
            "-".into()
        } else {
            node.reported_at
        };
        [
            node.name,
            node.state,
            node.worker,
            node.owned_labels.to_string(),
            reported,
            text::shorten(&node.error, 80),
        ]
    });
    table(std::iter::once(header).chain(rows))
}

pub fn node(node: &v1::NodeDetail) -> String {
    let summary = node.summary.clone().unwrap_or_default();
    let head = [
        ("Name", summary.name),
        ("State", summary.state),
        ("Error", summary.error),
        ("Worker", summary.worker),
        ("Version", summary.worker_version),
        ("Reported", summary.reported_at),
    ];
    [
        fields(head.into_iter().filter(|(_, value)| !value.is_empty())),
        section("Warnings", node.warnings.iter().cloned()),
        section("Labels", pairs(&node.labels)),
        section("Annotations", pairs(&node.annotations)),
        section("Resources", pairs(&node.resources)),
        section("Taints", node.taints.iter().cloned()),
        section("Topology", node.topology.iter().flat_map(topology_lines)),
        section(
            "Features",
            node.features
                .iter()
                .flat_map(|(name, set)| set_lines(name, set.clone().into())),
        ),
    ]
    .concat()
}

/// A row for each resource of each zone, and then the attributes.
fn topology_lines(topology: &v1::Topology) -> Vec<String> {
    let header = [
        "ZONE",
        "RESOURCE",
        "CAPACITY",
        "ALLOCATABLE",
        "AVAILABLE",
        "COSTS",
    ];
    let mut rows = vec![header.map(String::from)];
    for zone in TopologyContent::from(topology).zones {
        let costs: Vec<_> = zone.costs.iter().map(|it| it.value.to_string()).collect();
        let mut costs = costs.join(" ");
        let resources = zone.resources.into_iter();
        let mut resources: Vec<_> = resources
            .map(|it| [it.name, it.capacity.0, it.allocatable.0, it.available.0])
            .collect();
        if resources.is_empty() {
            resources.push(["-"; 4].map(String::from));
        }
        for [name, capacity, allocatable, available] in resources {
            let costs = std::mem::take(&mut costs);
            rows.push([
                zone.name.clone(),
                name,
                capacity,
                allocatable,
                available,
                costs,
            ]);
        }
    }
    let table = table(rows);
    let lines = table.lines().map(String::from);
    lines.chain(pairs(&topology.attributes)).collect()
}

fn set_lines(name: &str, set: FeatureSet) -> Vec<String> {
    let (flags, attributes, instances) = (
        set.flags.unwrap_or_default(),
        set.attributes.unwrap_or_default(),
        set.instances.unwrap_or_default(),
    );
    let size = attributes.len() + instances.len() + flags.len() / 8;
    if size > MAX_SHOWN_ELEMENTS {
        return vec![format!(
            "{name}: {} elements, which -o json shows",
            flags.len() + attributes.len() + instances.len()
        )];
    }
    let flags: Vec<_> = flags.iter().collect();
    let lines = (flags.chunks(8).map(|chunk| chunk.join(" ")))
        .chain(pairs(attributes.iter()))
        .chain(
            instances
                .iter()
                .map(|instance| pairs(instance.iter()).collect::<Vec<_>>().join(" ")),
        );
    std::iter::once(format!("{name}:"))
        .chain(lines.map(|line| format!("  {line}")))
        .collect()
}

fn pairs(
    pairs: impl IntoIterator<Item = (impl Display, impl Display)>,
) -> impl Iterator<Item = String> {
    pairs
        .into_iter()
        .map(|(key, value)| format!("{key}={value}"))
}

fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    table(
        rows.into_iter()
            .map(|(name, value)| [format!("{name}:"), value]),
    )
}

/// A title with indented lines below it. It is empty if there are no lines.
fn section(title: &str, lines: impl Iterator<Item = String>) -> String {
    let body = lines.fold(String::new(), |body, line| {
        body + "\n  " + &text::escape(&line)
    });
    if body.is_empty() {
        body
    } else {
        format!("\n\n{title}:{body}")
    }
}

/// The output of `admin node -o json`. Its features have the shape that `nodemark features` prints.
#[derive(Serialize)]
pub struct NodeJson<'a> {
    #[serde(flatten)]
    summary: &'a Option<v1::NodeSummary>,
    warnings: &'a [String],
    labels: &'a Attributes,
    annotations: &'a Attributes,
    resources: &'a Attributes,
    taints: &'a [String],
    unknown: &'a Attributes,
    /// It has the same shape as in the NodeResourceTopology.
    topology: Option<TopologyContent>,
    features: FeaturesSpec,
}

impl<'a> From<&'a v1::NodeDetail> for NodeJson<'a> {
    fn from(node: &'a v1::NodeDetail) -> Self {
        let v1::NodeDetail {
            summary,
            labels,
            annotations,
            resources,
            taints,
            features,
            unknown,
            warnings,
            topology,
        } = node;
        let sets = features
            .iter()
            .map(|(name, set)| (name.clone(), FeatureSet::from(set.clone()).into()));
        let features = FeaturesSpec::from(&sets.collect::<Features>());
        Self {
            summary,
            warnings,
            labels,
            annotations,
            resources,
            taints,
            unknown,
            topology: topology.as_ref().map(TopologyContent::from),
            features,
        }
    }
}
