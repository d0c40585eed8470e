//! Writes as a faulty master would. After all the run's restarts, the same watch and the same
//! checker must notice each write.

use serde_json::{Value, json};

use super::{
    checker::Breach,
    oracle::{self, Mistake},
    world::World,
};
use crate::support::feature;

pub async fn checker_sees_every_breach(world: &World) {
    let label = |key: &str, value: Option<&str>| json!({"metadata": {"labels": {key: value}}});
    let breaches_after = async |node: usize, patch: Value| {
        let path = format!("/api/v1/nodes/{}", oracle::name(node));
        world.cluster.send("PATCH", &path, patch).await;
        world.until_seen().await;
        world.checker.lock().take_breaches()
    };
    // The master puts this one back within milliseconds.
    let blink = label("example.com/gpu", None);
    assert_eq!(breaches_after(0, blink).await, [Breach::Lost]);
    let foreign = label("kubernetes.io/hostname", None);
    assert_eq!(breaches_after(1, foreign).await, [Breach::Foreign]);
    world.until_right().await;

    // From here on the master repairs nothing, and each write is also one in a pause.
    world.pause().await;
    let breaches_after = async |node, patch| {
        let mut breaches = breaches_after(node, patch).await;
        let count = breaches.len();
        breaches.retain(|&breach| breach != Breach::WriteInPause);
        assert_eq!(breaches.len() + 1, count, "no WriteInPause");
        breaches
    };

    // A label of a rule that no longer exists, on a node with an unknown source.
    let name = oracle::name(oracle::UNKNOWN_SOURCE_NODE);
    let leftover = label("example.com/draining", Some("true"));
    world.api.update_node(&name, |_| leftover.clone()).await;
    world.until_seen().await;
    assert_eq!(world.wrong_nodes().len(), 1);
    world.require_removals();
    assert_eq!(world.checker.lock().take_breaches(), [Breach::Overdue]);

    let taint = json!({"key": "example.com/drain", "value": "now", "effect": "NoExecute"});
    let pool: Vec<_> = oracle::pool(world.nodes.len()).collect();
    for mistake in Mistake::ALL {
        world.checker.lock().begin_mistake(mistake);
        for (count, &node) in pool[..=pool.len() / 10].iter().enumerate() {
            let patch = match mistake {
                Mistake::RuleDeleted => label("example.com/pool", None),
                Mistake::ValueMisspelt => label("example.com/tier", Some("fsat")),
                Mistake::TaintAdded => {
                    let node = world.cluster.node(&oracle::name(node)).await;
                    let taints = node["spec"]["taints"].as_array().into_iter().flatten();
                    json!({"spec": {"taints": taints.chain([&taint]).collect::<Vec<_>>()}})
                }
            };
            let expected = (count == pool.len() / 10).then_some(Breach::Evicted);
            assert_eq!(breaches_after(node, patch).await, expected.as_slice());
        }
    }

    let older = label(&feature("generation"), Some("0"));
    assert!((breaches_after(1, older).await).contains(&Breach::Backwards));

    let generation = world.nodes[2].generation.get();
    let other_machine = json!({"status": {"nodeInfo": {"bootID": oracle::boot_id(2, u32::MAX)}}});
    let status = format!("{}/status", oracle::name(2));
    (world.api.update_node(&status, |_| other_machine.clone())).await;
    let from_old_machine = label(&feature("generation"), Some(&(generation + 1).to_string()));
    assert!((breaches_after(2, from_old_machine).await).contains(&Breach::WrongMachine));
}
