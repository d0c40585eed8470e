//! The fault run: two masters and 200 workers keep their promises while everything around them
//! breaks. `docs/testing.md` says how to make it long.

mod api;
mod checker;
mod daemon;
mod etcd_watch;
mod gateway;
mod inject;
mod oracle;
mod schedule;
mod servers;
mod worker_proxy;
mod world;

use std::{collections::BTreeMap, env, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::{checker::Breach, schedule::Fault, world::World};
use crate::support::feature;

const NODES: usize = 200;
/// The time between the starts of two faults. Most last longer, and so overlap.
const PACE: Duration = Duration::from_millis(200);
/// How long to wait for a condition. It is long, so that a busy machine does not fail the run.
const TIMEOUT: Duration = Duration::from_mins(5);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_label_is_lost_whatever_breaks() {
    let (seed, wanted) = (setting("FAULT_SEED", 1), setting("FAULT_COUNT", 1));
    let started = Instant::now();
    let world = World::start(seed).await;
    let run = async {
        world.until_right().await;
        eprintln!("{NODES} nodes are labelled after {:.0?}", started.elapsed());
        let (mut rng, mut counts) = (Rng::with_seed(seed), BTreeMap::new());
        for number in 1.. {
            for fault in round(
                &world,
                schedule::faults_of_round(number, &mut rng),
                &mut rng,
            )
            .await
            {
                *counts.entry(fault).or_insert(0_u64) += 1;
            }
            world.until_right().await;
            let total: u64 = counts.values().sum();
            let elapsed = started.elapsed();
            eprintln!("round {number}: all is right after {total} faults and {elapsed:.0?}");
            if total >= wanted {
                // A master may take minutes to close them, so the one-round run does not wait.
                if number > 1 {
                    let noticed = async || world.proxy.half_open.is_empty().then_some(());
                    retry("every half-open connection is closed", noticed).await;
                }
                break;
            }
        }
        counts
    };
    let counts = tokio::select! {
        counts = run => counts,
        () = world.supervise() => unreachable!(),
    };
    for (fault, count) in counts {
        eprintln!("{count:6} {fault:?}");
    }
    eprintln!("{}", world.checker.lock().seen);
    world.assert_no_breach();

    the_watch_still_sees_every_breach(&world).await;
    world.finish();
}

/// Injects `faults` while the machines change. Returns them when each has taken effect.
async fn round(world: &World, faults: Vec<Fault>, rng: &mut Rng) -> Vec<Fault> {
    let churn = world.churn(rng.fork());
    let faults = faults.into_iter().zip(0..).map(|(fault, place)| {
        let mut rng = rng.fork();
        async move {
            sleep(PACE * place).await;
            // A fault that had no effect is tried again.
            retry(&format!("{fault:?} takes effect"), async || {
                world.note(&format!("{fault:?} {place} starts"));
                world.inject(fault, &mut rng).await.then_some(())
            })
            .await;
            world.note(&format!("{fault:?} {place} is over"));
            fault
        }
    });
    tokio::select! {
        faults = join_all(faults) => faults,
        () = churn => unreachable!(),
    }
}

/// Writes as a bad master would. After all those restarts, the same watch must notice each write.
async fn the_watch_still_sees_every_breach(world: &World) {
    let label = |key: &str, value: Option<&str>| json!({"metadata": {"labels": {key: value}}});
    let breaches_after = async |node: usize, patch| {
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

    world.pause().await;
    let leftover = label("example.com/has-option-c", Some("left"));
    assert!((breaches_after(2, leftover).await).contains(&Breach::WriteInPause));
    assert_eq!(world.wrong_nodes().len(), 1);
    let older = label(&feature("generation"), Some("0"));
    assert!((breaches_after(3, older).await).contains(&Breach::Backwards));
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| {
        let number = value.parse();
        number.unwrap_or_else(|_| panic!("{name} is {value:?}, which is not a whole number"))
    })
}

/// Tries until there is a result. Under faults, anything may fail for a while.
async fn retry<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(result) = attempt().await {
            return result;
        }
        assert!(
            Instant::now() < deadline,
            "waited {TIMEOUT:?} in vain until {what}"
        );
        sleep(Duration::from_millis(200)).await;
    }
}
