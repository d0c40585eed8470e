//! Reads NodeFeatureRules and NodeFeatures from files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{bail, ensure};
use kube::Resource as _;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    api::nfd::{
        HAND_BACK_LABEL, NODE_NAME_LABEL, NodeFeatureRule, NodeFeatureRuleSpec, NodeFeatureSpec,
        WORKER_VERSION_ANNOTATION,
    },
    features::{Attributes, FeaturesSpec, Report},
    files::{
        config::Ignored,
        yaml::{self, Decoded, Document, UnknownKey},
    },
    rules::{
        RuleSet,
        budget::{Limits, SharedBudget},
    },
    text,
};

/// A Kubernetes object of which only `spec` is read. The rest is accepted as it is, since exported
/// objects have many keys there that deserve no warning.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(
    dead_code,
    reason = "the ignored keys are listed so that they are not called unknown"
)]
struct WithSpec<Spec> {
    #[serde(default)]
    api_version: Ignored,
    #[serde(default)]
    kind: Ignored,
    #[serde(default)]
    metadata: Ignored,
    spec: Spec,
    #[serde(default)]
    status: Ignored,
}

/// A Kubernetes object of which only `metadata` is read.
#[derive(Deserialize)]
struct WithMetadata {
    #[serde(default)]
    metadata: FileMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FileMetadata {
    name: String,
    namespace: String,
    labels: Attributes,
    annotations: Attributes,
}

/// A NodeFeatureRule in a file.
pub struct RuleManifest {
    pub name: String,
    pub document: Document,
    pub spec: NodeFeatureRuleSpec,
    /// Keys that the spec's type does not have. Each is among the warnings too.
    pub unknown_keys: Vec<UnknownKey>,
}

/// The features and labels that one NodeFeature, or one scan of this machine, gives a node.
pub struct NodeFeatureReport {
    pub name: String,
    /// Whether it comes from another program than the node's worker, be that ours or NFD's.
    pub is_third_party: bool,
    pub report: Report,
}

/// Reads and compiles the NodeFeatureRules in `paths`, in the order in which they run. Files give
/// no age, so the objects draw on the budget in that order too.
pub fn rules(paths: &[PathBuf], warnings: &mut Vec<String>) -> anyhow::Result<Vec<RuleSet>> {
    let mut budget = SharedBudget::new(Limits::RULES);
    let compile = |object: &RuleManifest| {
        RuleSet::pending(&object.name, None).fit(&mut budget, "", || &object.spec.rules)
    };
    Ok(rule_manifests(paths, warnings)?
        .iter()
        .filter_map(compile)
        .collect())
}

/// Reads the NodeFeatureRules in `paths`, in the order in which the master runs them. Of two with
/// the same name the later wins, as it would after `kubectl apply`.
pub fn rule_manifests(
    paths: &[PathBuf],
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<RuleManifest>> {
    rule_manifests_in(documents(paths, warnings)?, warnings)
}

/// As [`rule_manifests`], for documents that have been read already.
pub fn rule_manifests_in(
    documents: Vec<Document>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<RuleManifest>> {
    let mut by_name = BTreeMap::new();
    for document in documents {
        let Some((FileMetadata { name, .. }, decoded)) =
            object::<NodeFeatureRuleSpec>(&document, "NodeFeatureRule", warnings)?
        else {
            continue;
        };
        if let Some(why) = why_never_read(&document) {
            bail!(why);
        }
        let position = document.position();
        ensure!(
            !name.is_empty(),
            "{position}: the object has no metadata.name, which decides the order of rules"
        );
        if by_name.contains_key(&name) {
            warnings.push(format!(
                "{position}: this replaces an earlier object named {name}"
            ));
        }
        let object = RuleManifest {
            name: name.clone(),
            document,
            spec: decoded.value.spec,
            unknown_keys: decoded.unknown_keys,
        };
        by_name.insert(name, object);
    }
    Ok(by_name.into_values().collect())
}

/// Reads the NodeFeatures of one node from `paths`, in the order in which the master would apply
/// them: those in the namespace of the worker's object first, then by name and namespace.
pub fn reports(
    paths: &[PathBuf],
    node: Option<&str>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<NodeFeatureReport>> {
    let mut objects = Vec::new();
    let earlier_warnings = warnings.len();
    for document in documents(paths, warnings)? {
        if document.kind().is_none() && is_bare_features(&document) {
            let features = decode::<FeaturesSpec>(&document, warnings)?.value;
            objects.push((
                FileMetadata::default(),
                NodeFeatureSpec {
                    features,
                    ..NodeFeatureSpec::default()
                },
            ));
        } else {
            let found = object::<NodeFeatureSpec>(&document, "NodeFeature", warnings)?;
            // Its features are still good for trying rules on.
            warnings.extend(found.as_ref().and_then(|_| why_never_read(&document)));
            objects.extend(found.map(|(metadata, decoded)| (metadata, decoded.value.spec)));
        }
    }
    if objects.is_empty() {
        // Warnings are not printed after an error, so this one includes the warning that explains
        // it.
        let why = warnings.get(earlier_warnings).map_or("", String::as_str);
        bail!("--from names no NodeFeature: {why}");
    }

    objects.retain(|(metadata, _)| !metadata.labels.contains_key(HAND_BACK_LABEL));

    let nodes: BTreeSet<_> = objects
        .iter()
        .filter_map(|(metadata, _)| metadata.labels.get(NODE_NAME_LABEL).cloned())
        .collect();
    if nodes.len() > 1 {
        let Some(node) = node.filter(|&node| nodes.contains(node)) else {
            let examples: Vec<_> = nodes.iter().take(3).map(String::as_str).collect();
            bail!(
                "the NodeFeatures are about {} nodes, such as {}; pick one of them with --node-name",
                nodes.len(),
                examples.join(", ")
            );
        };
        objects.retain(|(metadata, _)| {
            metadata
                .labels
                .get(NODE_NAME_LABEL)
                .is_none_or(|other| other == node)
        });
    } else if let (Some(found), Some(asked)) = (nodes.first(), node)
        && found != asked
    {
        let found = text::showable(found, 253);
        warnings.push(format!("the NodeFeatures are about {found}, not {asked}"));
    }
    let of_worker =
        |metadata: &&FileMetadata| metadata.annotations.contains_key(WORKER_VERSION_ANNOTATION);
    let own_namespace = objects.iter().map(|(metadata, _)| metadata).find(of_worker);
    let own_namespace = own_namespace.map(|metadata| metadata.namespace.clone());
    objects.sort_by_cached_key(|(metadata, _)| {
        (
            Some(&metadata.namespace) != own_namespace.as_ref(),
            metadata.name.clone(),
            metadata.namespace.clone(),
        )
    });
    Ok(objects.into_iter().map(to_report).collect())
}

/// Decodes the spec of an object of any of NFD's kinds.
pub fn spec<Spec: DeserializeOwned>(
    document: &Document,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Spec> {
    warnings.extend(why_never_read(document));
    Ok(decode::<WithSpec<Spec>>(document, warnings)?.value.spec)
}

fn to_report((metadata, spec): (FileMetadata, NodeFeatureSpec)) -> NodeFeatureReport {
    let FileMetadata {
        name,
        namespace,
        labels,
        annotations,
    } = metadata;
    let slash = if namespace.is_empty() { "" } else { "/" };
    NodeFeatureReport {
        name: format!("NodeFeature {namespace}{slash}{name}"),
        is_third_party: !annotations.contains_key(WORKER_VERSION_ANNOTATION)
            && labels.get(NODE_NAME_LABEL) != Some(&name),
        report: Report {
            features: spec.features.into(),
            labels: spec.labels,
            ..Report::default()
        },
    }
}

fn documents(paths: &[PathBuf], warnings: &mut Vec<String>) -> anyhow::Result<Vec<Document>> {
    let mut documents = Vec::new();
    for path in paths {
        let objects = yaml::objects(yaml::read(path)?);
        if objects.is_empty() {
            warnings.push(format!("{} holds no object", path.display()));
        }
        documents.extend(objects);
    }
    Ok(documents)
}

/// Whether `document` has features at its top level, as `nodemark features` prints them.
fn is_bare_features(document: &Document) -> bool {
    let keys = document.decode::<BTreeMap<String, Option<Ignored>>>();
    keys.is_ok_and(|keys| {
        ["flags", "attributes", "instances"]
            .iter()
            .any(|&key| keys.value.contains_key(key))
    })
}

/// Decodes an object of this `kind`. Another kind gives a warning and `None`, since manifests often
/// hold several.
fn object<Spec: DeserializeOwned>(
    document: &Document,
    kind: &str,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Option<(FileMetadata, Decoded<WithSpec<Spec>>)>> {
    match document.kind() {
        None => bail!(
            "{}: this is not a Kubernetes object; it should have `kind: {kind}`",
            document.position()
        ),
        Some(other) if other != kind => {
            warnings.push(format!(
                "{}: skipped an object whose kind is \"{other}\", not {kind}",
                document.position()
            ));
            Ok(None)
        }
        Some(_) => Ok(Some((
            document.decode::<WithMetadata>()?.value.metadata,
            decode::<WithSpec<Spec>>(document, warnings)?,
        ))),
    }
}

/// Says so if the master would never see this object, because it is of another API group or version.
/// NFD's operators have kinds of the same names in `nfd.openshift.io` and `nfd.kubernetes.io`.
fn why_never_read(document: &Document) -> Option<String> {
    let ours = NodeFeatureRule::api_version(&());
    let written = document.api_version().filter(|&it| it != ours)?;
    Some(format!(
        "{}: the master does not read objects of apiVersion \"{}\"; change it to {ours}, and apply the object again",
        document.position(),
        text::showable(written, 320)
    ))
}

fn decode<T: DeserializeOwned>(
    document: &Document,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Decoded<T>> {
    let decoded = document.decode::<T>()?;
    warnings.extend(decoded.unknown_keys.iter().map(ToString::to_string));
    warnings.extend(decoded.ambiguous_scalars.iter().map(ToString::to_string));
    Ok(decoded)
}
