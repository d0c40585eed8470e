//! The Events that tell of a change in a device's health, on its Node and on the pods that hold it.

use std::fmt::Write;

use crate::{
    api::v1::Repair,
    master::{
        cache::devices::{AffectedPod, HealthChange},
        events::{EventSubject, Events, Severity},
    },
    text::some_of,
};

const UNHEALTHY: &str = "DeviceUnhealthy";

/// An Event's topic has the time of its fault, so that a restart of worker or master repeats none.
pub fn record(
    events: &Events,
    node: &EventSubject,
    changes: Vec<HealthChange>,
    pods: Vec<AffectedPod>,
) {
    for HealthChange {
        state,
        ids,
        holders,
    } in changes
    {
        let (since, ids, topic) = (state.since, ids.join(", "), format!("{state:?}"));
        let Some(cause) = &state.unhealthy_reason else {
            let message = format!("no longer out of service since {since:.0}: {ids}");
            events.record_once(node, Severity::Normal, "DeviceHealthy", &topic, &message);
            continue;
        };
        let mut message = cause.clone();
        if state.repair != Repair::None {
            let _ = write!(message, "; {}", state.repair.advice());
        }
        if !holders.is_empty() {
            let _ = write!(message, "; held by {}", some_of(holders.iter()));
        }
        let _ = write!(message, "; out of service since {since:.0}: {ids}");
        events.warn_once(node, UNHEALTHY, &topic, &message);
    }
    for AffectedPod { pod, device, state } in pods {
        let message = format!(
            "this pod holds {device} of node {}, which is out of service since {:.0}: {}; {}",
            node.key.name,
            state.since,
            state.unhealthy_reason.as_deref().unwrap_or_default(),
            state.repair.advice()
        );
        events.warn_once(
            &EventSubject::of_pod(&pod),
            UNHEALTHY,
            &format!("{pod}/{device}/{state:?}"),
            &message,
        );
    }
}
