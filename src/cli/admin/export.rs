//! `nodemark admin export`. It prints each node as it arrives, so its memory does not grow with the
//! cluster.

use anyhow::anyhow;

use super::{fleet::SelectorFlag, session::Session};
use crate::{
    api::{
        dial,
        nfd::{NODE_NAME_LABEL, NodeFeature, NodeFeatureSpec},
        v1::{self, NodeSample},
    },
    cli::output::{self, Format},
    features::{FeatureSet, Features},
};

pub async fn run(
    master: &mut Session,
    selector: SelectorFlag,
    format: Format,
) -> anyhow::Result<()> {
    let request = v1::ExportRequest {
        selector: selector.into(),
    };
    let mut nodes = master
        .read(request, async |client, request| {
            client.export(request).await
        })
        .await?;
    let (mut silent, mut incomplete, mut separator) =
        (NodeSample::default(), NodeSample::default(), "");
    if format == Format::Json {
        output::print(r#"{"apiVersion": "v1", "kind": "List", "items": ["#)?;
    }
    let cut_short = |status| anyhow!("the export is incomplete: {}", dial::describe(&status));
    while let Some(node) = nodes.message().await.map_err(cut_short)? {
        if node.silent {
            silent.add(&node.name);
            continue;
        }
        if !node.unknown.is_empty() {
            incomplete.add(&node.name);
        }
        let object = node_feature(node);
        output::print(&match format {
            Format::Json => format!("{separator}{}", serde_json::to_string(&object)?),
            Format::Text => format!("---\n{}", serde_saphyr::to_string(&object)?),
        })?;
        separator = ",";
    }
    if format == Format::Json {
        output::print("]}")?;
    }
    for (nodes, what) in [
        (silent, "the master has no features of"),
        (incomplete, "sets that cannot be read are left out on"),
    ] {
        if nodes.count > 0 {
            output::warn(format!("{what} {nodes}"));
        }
    }
    Ok(())
}

fn node_feature(node: v1::ExportedNode) -> NodeFeature {
    let features: Features = node
        .features
        .into_iter()
        .map(|(name, set)| (name, FeatureSet::from(set).into()))
        .collect();
    let mut object = NodeFeature::new(
        &node.name,
        NodeFeatureSpec {
            features: (&features).into(),
            labels: node.labels,
        },
    );
    object.metadata.labels = Some([(NODE_NAME_LABEL.into(), node.name)].into());
    object
}
