//! Starts the selected providers, and merges what they produce.

use std::path::PathBuf;

use futures::{StreamExt, future::select_all, stream::FuturesUnordered};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    commands::{CommandRunner, Release},
    plugin_server::{self, PluginMetrics},
    provider::{DeviceFindings, Latest, ProviderContext, ProviderError, ProviderOutputs},
    registry::WorkerProviders,
    resource::Offer,
};
use crate::{
    api::v1::{DeviceHealth, GpuList, worker_message::Kind},
    files::channel::send_if_changed,
};

/// The outputs of all running providers, which run until this and the channels from it are dropped.
pub struct RunningDevices {
    pub findings: Latest<Vec<DeviceFindings>>,
    /// For the master: the devices' health, the GPU list, and the results of commands.
    pub messages: Vec<Latest<Kind>>,
    /// Some labels are unknown until the master has sent the Node's settings.
    pub awaits_settings: bool,
    offers: Vec<Offer>,
    health: Vec<Latest<DeviceHealth>>,
}

impl RunningDevices {
    pub async fn start(
        providers: &WorkerProviders,
        context: &ProviderContext,
        release: Release,
    ) -> Result<Self, ProviderError> {
        let mut outputs = Vec::new();
        for provider in providers.selected() {
            outputs.push(provider.start(context.clone()).await?);
        }
        let mut running = Self::merge(&outputs);
        let commands = CommandRunner {
            providers: providers.clone(),
            context: context.clone(),
            release,
            gpu_list: running.messages[1].clone(),
        };
        running.messages.push(commands.spawn());
        Ok(running)
    }

    /// Waits until a provider no longer sends its devices' health, which would be a bug.
    pub async fn failed(&self) {
        let ended = self
            .health
            .iter()
            .cloned()
            .map(|mut health| Box::pin(async move { while health.changed().await.is_ok() {} }));
        let mut ended: FuturesUnordered<_> = ended.collect();
        if ended.next().await.is_none() {
            std::future::pending::<()>().await;
        }
    }

    fn merge(outputs: &[ProviderOutputs]) -> Self {
        let health = combine(outputs.iter().filter_map(|it| it.health.clone()), |all| {
            let merged = all.into_iter().reduce(|mut merged: DeviceHealth, next| {
                merged.devices.extend(next.devices);
                let kinds = next.checked.into_iter().flat_map(|it| it.kinds);
                merged.checked.get_or_insert_default().kinds.extend(kinds);
                merged
            });
            merged.map(Kind::DeviceHealth)
        });
        let gpu_list = combine(outputs.iter().filter_map(|it| it.gpu_list.clone()), |all| {
            let merged = all.into_iter().reduce(|mut merged: GpuList, next| {
                merged.gpus.extend(next.gpus);
                merged.resources.extend(next.resources);
                merged.labels_only &= next.labels_only;
                merged.held_config = merged.held_config.or(next.held_config);
                merged.dra = merged.dra.or(next.dra);
                merged.released_until_unix_ms = merged
                    .released_until_unix_ms
                    .min(next.released_until_unix_ms);
                merged
            });
            merged.map(Kind::Gpus)
        });
        Self {
            findings: combine(outputs.iter().filter_map(|it| it.findings.clone()), Some),
            messages: vec![health, gpu_list],
            health: outputs.iter().filter_map(|it| it.health.clone()).collect(),
            awaits_settings: outputs.iter().any(|it| it.awaits_settings),
            offers: outputs.iter().filter_map(|it| it.offer.clone()).collect(),
        }
    }

    /// Serves the offers to the kubelet until the handle is dropped, which removes the sockets.
    pub fn serve(
        &self,
        socket_dir: PathBuf,
        metrics: PluginMetrics,
    ) -> Option<AbortOnDropHandle<()>> {
        let server = plugin_server::run(socket_dir, self.offers.clone(), metrics);
        (!self.offers.is_empty()).then(|| AbortOnDropHandle::new(tokio::spawn(server)))
    }
}

/// A channel with what `merge` makes of the newest values of `inputs`, once each has one.
fn combine<T, U>(
    inputs: impl Iterator<Item = Latest<T>>,
    merge: fn(Vec<T>) -> Option<U>,
) -> Latest<U>
where
    T: Clone + Send + Sync + 'static,
    U: PartialEq + Send + Sync + 'static,
{
    let mut inputs: Vec<_> = inputs.collect();
    let newest = move |inputs: &mut [Latest<T>]| {
        let values = inputs.iter_mut().map(|it| it.borrow_and_update().clone());
        values.collect::<Option<_>>().and_then(merge)
    };
    let (sender, receiver) = watch::channel(newest(&mut inputs));
    if inputs.is_empty() {
        return receiver;
    }
    tokio::spawn(async move {
        loop {
            let changes = inputs.iter_mut().map(|input| {
                Box::pin(async {
                    // An input that has ended keeps its last value.
                    if input.changed().await.is_err() {
                        std::future::pending::<()>().await;
                    }
                })
            });
            tokio::select! {
                () = sender.closed() => return,
                _ = select_all(changes) => {}
            }
            send_if_changed(&sender, newest(&mut inputs));
        }
    });
    receiver
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::devices::{
        health::{Monitoring, Unhealthy},
        publisher::{ListedGpu, Publisher},
    };

    #[tokio::test(start_paused = true)]
    async fn the_gpus_of_two_vendors_are_one_list_once_both_have_published() {
        let mut vendors = [Publisher::default(), Publisher::default()];
        let running = RunningDevices::merge(&vendors.each_ref().map(Publisher::outputs));
        let list = &running.messages[1];
        for (vendor, uuid) in vendors.iter_mut().zip(["a", "b"]) {
            assert_eq!(*list.borrow(), None);
            let unhealthy = [("b".into(), Unhealthy::not_ready("hot"))].into();
            vendor.publish_health(unhealthy, &Monitoring::Active, Timestamp::UNIX_EPOCH);
            vendor.publish_list(
                &[ListedGpu {
                    uuid,
                    ..ListedGpu::default()
                }],
                GpuList::default(),
            );
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        let Some(Kind::Gpus(list)) = list.borrow().clone() else {
            unreachable!()
        };
        let gpus: Vec<_> = list
            .gpus
            .iter()
            .map(|it| (&*it.uuid, &*it.ailment))
            .collect();
        assert_eq!(gpus, [("a", ""), ("b", "hot")]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_provider_whose_task_has_ended_is_noticed() {
        let mut vendors = vec![Publisher::default(), Publisher::default()];
        let running =
            RunningDevices::merge(&vendors.iter().map(Publisher::outputs).collect::<Vec<_>>());
        let has_failed = async || {
            tokio::time::timeout(std::time::Duration::from_hours(1), running.failed())
                .await
                .is_ok()
        };
        assert!(!has_failed().await);
        vendors.pop();
        assert!(has_failed().await);
    }
}
