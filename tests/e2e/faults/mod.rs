//! The fault run: two masters and 200 workers keep their promises while everything around them
//! breaks, and people make mistakes. `docs/testing.md` says how to make it long.

mod admin;
mod api;
mod checker;
mod converge;
mod daemon;
mod etcd_watch;
mod gateway;
mod inject;
mod masters;
mod mistakes;
mod node;
mod node_faults;
mod oracle;
mod protobuf;
mod schedule;
mod self_check;
mod servers;
mod settings;
mod upgrade;
mod worker_proxy;
mod world;

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use self::{schedule::Fault, settings::Settings, world::World};

/// The time between the starts of two faults. Most last longer, and so overlap.
const PACE: Duration = Duration::from_millis(200);
/// How long to wait for a condition. It is long, so that a busy machine does not fail the run.
const TIMEOUT: Duration = Duration::from_mins(5);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_label_is_lost_whatever_breaks() {
    let settings = Settings::from_env();
    let started = Instant::now();
    let world = World::start(&settings).await;
    let run = async {
        world.until_right().await;
        let (nodes, elapsed) = (settings.nodes, started.elapsed());
        eprintln!("{nodes} nodes are labelled after {elapsed:.0?}");
        world.assert_sources_are_unknown().await;
        let (mut rng, mut counts) = (Rng::with_seed(settings.seed), BTreeMap::new());
        for number in 1.. {
            let mut faults = schedule::faults_of_round(number, &mut rng);
            faults.retain(|fault| settings.kinds.contains(fault));
            for fault in round(&world, faults, &mut rng).await {
                *counts.entry(fault).or_insert(0_u64) += 1;
            }
            world.until_right().await;
            let total: u64 = counts.values().sum();
            let elapsed = started.elapsed();
            eprintln!("round {number}: all is right after {total} faults and {elapsed:.0?}");
            if total >= settings.count {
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
    eprintln!("{}", world.checker.lock().summary());
    world.assert_no_breach();

    self_check::checker_sees_every_breach(&world).await;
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
