//! Rolling upgrades from the first release, while the machines change and the checker watches.

use std::{env, path::PathBuf};

use fastrand::Rng;
use futures::{StreamExt, stream};
use rustix::process::Signal;

use super::{daemon::link_binary, retry, settings::Settings, world::World};

/// How many workers are replaced at a time.
const MAX_UNAVAILABLE: usize = 10;

#[derive(Clone, Copy)]
enum Role {
    Masters,
    Workers,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a build of commit 25f0b12, named by NODEMARK_RELEASED"]
async fn no_label_moves_when_the_masters_are_upgraded_first() {
    upgrade([Role::Masters, Role::Workers]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a build of commit 25f0b12, named by NODEMARK_RELEASED"]
async fn no_label_moves_when_the_workers_are_upgraded_first() {
    upgrade([Role::Workers, Role::Masters]).await;
}

async fn upgrade(order: [Role; 2]) {
    let released = env::var_os("NODEMARK_RELEASED").expect("NODEMARK_RELEASED is set");
    let mut settings = Settings::from_env();
    let current = std::mem::replace(&mut settings.binary, PathBuf::from(released));
    let world = World::start(&settings).await;
    let roll = async {
        world.until_all_are_updated().await;
        for role in order {
            match role {
                Role::Masters => {
                    link_binary(&world.master_binary, &current);
                    world.replace_masters().await;
                }
                Role::Workers => {
                    link_binary(&world.fleet.binary, &current);
                    world.replace_workers().await;
                }
            }
            world.until_all_are_updated().await;
        }
    };
    let run = async {
        tokio::select! {
            () = roll => {}
            () = world.churn(Rng::with_seed(settings.seed)) => unreachable!(),
        }
        world.until_right().await;
    };
    tokio::select! {
        () = run => {}
        () = world.supervise() => unreachable!(),
    }
    eprintln!("{}", world.checker.lock().summary());
    world.assert_no_breach();
    world.finish();
}

impl World {
    async fn until_all_are_updated(&self) {
        let each = |number| self.until_updated(number);
        (stream::iter(0..self.nodes.len()).for_each_concurrent(None, each)).await;
    }

    async fn replace_masters(&self) {
        for master in &self.masters {
            master.daemon.end(Signal::TERM).await;
            master.daemon.start_again();
            retry("the master listens", async || {
                master.has_started().then_some(())
            })
            .await;
            self.leader().await;
        }
    }

    async fn replace_workers(&self) {
        let replace = async |number: usize| {
            let host = self.nodes[number].host();
            host.worker.end(Signal::TERM).await;
            host.worker.start_again();
            retry("the worker reports", async || {
                host.has_reported().then_some(())
            })
            .await;
        };
        (stream::iter(0..self.nodes.len()).for_each_concurrent(MAX_UNAVAILABLE, replace)).await;
    }
}
