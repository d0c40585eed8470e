//! The targets for a master's inputs other than feature reports.

use jiff::Timestamp;
use kube::api::WatchEvent;
use prost::Message;
use serde_json::json;

use super::{accepted, assert_printable, parts};
use crate::{
    api::{
        protobuf,
        topology::TopologyContent,
        v1::{Hardware, WorkerMessage, worker_message::Kind},
    },
    master::{
        cache::{
            NodeObject, WatchUpdate, bounded_gpus, devices::DeviceHealthStates,
            topology::ReportedTopology,
        },
        fpga::{
            mappings::{self, MappingEntry, Mappings},
            review::respond,
        },
        key::ObjectKey,
    },
};

/// Takes the messages of one worker's stream, as protobuf.
pub fn worker_messages(input: &[u8]) -> bool {
    let (mut devices, mut topology) = (DeviceHealthStates::default(), ReportedTopology::default());
    let mut gpus = Vec::new();
    for message in parts(input).filter_map(|part| WorkerMessage::decode(part).ok()?.kind) {
        match message {
            Kind::DeviceHealth(health) => drop(devices.update(health, Timestamp::UNIX_EPOCH)),
            Kind::Topology(report) => topology.update(report).iter().for_each(assert_printable),
            Kind::Gpus(list) => gpus = bounded_gpus(list).gpus,
            Kind::Report(_) | Kind::Token(_) | Kind::CommandResult(_) => {}
        }
    }
    for (id, reason, _) in devices.unhealthy(Hardware::Gpu) {
        assert_printable(&[id, reason].concat());
    }
    for gpu in &gpus {
        assert_printable(&[&*gpu.uuid, &gpu.model, &gpu.ailment, &gpu.last_fault].concat());
    }
    topology.warnings.iter().for_each(assert_printable);
    let published = topology.zones().map(|it| TopologyContent::from(&it));
    published.is_some() && !gpus.is_empty() && devices.unhealthy(Hardware::Gpu).count() > 0
}

/// Takes one event of the watch of Nodes, as protobuf.
pub fn node_event(input: &[u8]) -> bool {
    let event = accepted(protobuf::decode_event::<NodeObject>(input.to_vec().into()));
    let Some(WatchEvent::Added(node) | WatchEvent::Modified(node)) = event else {
        return false;
    };
    let view = node.view();
    assert_eq!(node.view_after(&view), view);
    view.labels.contains_key("zone") && !view.taints.is_empty()
}

/// Takes the body of a request to the FPGA webhook.
pub fn review(input: &[u8]) -> bool {
    let spec = json!({"mode": "region", "interfaceId": "ce48", "afuId": "d842"});
    let function = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
    let key = ObjectKey {
        name: "nlb0".into(),
        ..ObjectKey::default()
    };
    let mappings = Mappings::default();
    mappings.apply(
        mappings::MappingKind::Function,
        WatchUpdate::Put(key, MappingEntry::of_function(&function)),
    );
    let Some(reply) = accepted(respond(input, &mappings)) else {
        return false;
    };
    let denial = reply["response"]["status"]["message"].as_str();
    denial.iter().for_each(assert_printable);
    reply["response"]["patch"].is_string()
}
