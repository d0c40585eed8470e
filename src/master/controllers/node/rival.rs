//! Finds out who else writes a key of a Node.

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry};
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::{
    api::cluster::{self, FIELD_MANAGER},
    rules::filter::ItemKind,
    text,
};

/// Names the other writer of `key`, for a message. A writer chooses its own field manager's name,
/// so no decision rests on it.
pub async fn describe(client: &Client, node: &str, kind: ItemKind, key: &str) -> String {
    let named = ListParams::default().fields(&format!("metadata.name={node}"));
    let listed =
        cluster::call_promptly(Api::<Node>::all(client.clone()).list_metadata(&named)).await;
    let entries = listed
        .iter()
        .flatten()
        .flat_map(ResourceExt::managed_fields);
    match manager(entries, kind, key) {
        Some(manager) => format!("field manager \"{}\"", text::showable(manager, 128)),
        // A write that only removes a field leaves no entry in `managedFields`.
        None => "a writer that only the API server's audit log can name".into(),
    }
}

/// The field manager, other than ours, that owns `key`.
fn manager<'a>(
    entries: impl Iterator<Item = &'a ManagedFieldsEntry>,
    kind: ItemKind,
    key: &str,
) -> Option<&'a str> {
    let field = format!("f:{key}");
    let path = match kind {
        ItemKind::Label => vec!["f:metadata", "f:labels", &field],
        ItemKind::Annotation => vec!["f:metadata", "f:annotations", &field],
        ItemKind::Resource => vec!["f:status", "f:capacity", &field],
        ItemKind::Taint => vec!["f:spec", "f:taints"],
    };
    let owns = |entry: &&ManagedFieldsEntry| {
        let fields = entry.fields_v1.as_ref().map(|fields| &fields.0);
        fields.is_some_and(|fields| {
            path.iter()
                .try_fold(fields, |it, step| it.get(step))
                .is_some()
        })
    };
    let mut managers = entries.filter(owns).filter_map(|it| it.manager.as_deref());
    managers.find(|manager| *manager != FIELD_MANAGER)
}
