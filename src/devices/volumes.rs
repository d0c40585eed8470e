//! One resource for each attached cloud volume, so that a pod that asks for it runs where it is.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    slice,
    sync::Arc,
};

use regex::Regex;
use tokio::{sync::watch, time::timeout};
use tracing::warn;

use super::{
    plugin_server::{self, REREAD},
    provider::{Provider, ProviderContext, ProviderError, ProviderOutputs, WorkerMode},
    resource::{Device, DeviceNode, Grant, Offer, Resource, Resources},
};
use crate::{files::watch::FileWatch, gocompat::pattern, text::escape};

const LINKS_DIR: &str = "dev/disk/by-id";

#[derive(Clone, Debug, clap::Args)]
#[group(id = "volumes")]
pub struct VolumeProvider {
    /// The folder of links to attached volumes [default: /dev/disk/by-id, under --host-root]
    #[arg(long = "volumes-dir", id = "volumes_dir", value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The part of a link's name that is a volume's ID; other links are ignored
    #[arg(long = "volumes-pattern", id = "volumes_pattern", value_name = "REGEXP", default_value = "vol-.....$", value_parser = pattern::compile)]
    pattern: Regex,
    /// A volume is offered as the resource DOMAIN/ID
    #[arg(long = "volumes-domain", id = "volumes_domain", value_name = "DOMAIN", default_value = "volumes.brightbox.com", value_parser = parse_domain)]
    domain: String,
}

fn parse_domain(domain: &str) -> Result<String, String> {
    plugin_server::check_name(&format!("{domain}/id")).map(|()| domain.into())
}

#[tonic::async_trait]
impl Provider for VolumeProvider {
    async fn start(&self, context: ProviderContext) -> Result<ProviderOutputs, ProviderError> {
        let start = || offer(self, &context.host_root);
        Ok(ProviderOutputs {
            offer: (context.worker_mode == WorkerMode::Serve).then(start),
            ..ProviderOutputs::default()
        })
    }
}

/// Follows the folder for as long as the offer is held.
fn offer(options: &VolumeProvider, host_root: &Path) -> Offer {
    let dir = (options.dir.clone()).unwrap_or_else(|| host_root.join(LINKS_DIR));
    let volumes = Volumes {
        host_dir: Path::new("/").join(dir.strip_prefix(host_root).unwrap_or(&dir)),
        dir,
        options: options.clone(),
    };
    let (sender, offer) = watch::channel(Resources::new());
    tokio::spawn(async move {
        tokio::select! {
            () = volumes.follow(&sender) => {}
            () = sender.closed() => {}
        }
    });
    offer
}

struct Volumes {
    dir: PathBuf,
    /// The same folder, as the container runtime knows it.
    host_dir: PathBuf,
    options: VolumeProvider,
}

impl Volumes {
    async fn follow(&self, sender: &watch::Sender<Resources>) {
        let mut watch = FileWatch::new([self.dir.clone()]);
        let mut failing = false;
        loop {
            match self.links() {
                Ok(links) => {
                    failing = false;
                    sender.send_replace(self.resources(&links));
                    watch.changed().await;
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        let folder = escape(&self.dir.to_string_lossy());
                        warn!(folder, %error, "cannot list volumes, so the last list stays");
                    }
                    let _ = timeout(REREAD, watch.changed()).await;
                }
            }
        }
    }

    /// The names of the links, sorted.
    fn links(&self) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(&self.dir) {
            // udev removes the folder with its last link.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut links = Vec::new();
        for entry in entries {
            let entry = entry?;
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                links.extend(entry.file_name().into_string());
            }
        }
        links.sort();
        Ok(links)
    }

    fn resources(&self, links: &[String]) -> Resources {
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        for link in links {
            if let Some(id) = self.options.pattern.find(link) {
                let path = self.host_dir.join(link).to_string_lossy().into_owned();
                by_id.entry(id.as_str()).or_default().push(DeviceNode {
                    container_path: path.clone(),
                    host_path: path,
                    permissions: "rw",
                });
            }
        }
        let resource = |(id, nodes): (&str, _)| {
            let device = Device {
                id: id.into(),
                healthy: true,
                numa_node: None,
            };
            let volume: Arc<dyn Resource> = Arc::new(Volume { device, nodes });
            (format!("{}/{id}", self.options.domain), volume)
        };
        by_id.into_iter().map(resource).collect()
    }
}

struct Volume {
    device: Device,
    /// One for each of its links.
    nodes: Vec<DeviceNode>,
}

impl Resource for Volume {
    fn devices(&self) -> &[Device] {
        slice::from_ref(&self.device)
    }

    fn allocate(&self, _: &[String]) -> Result<Grant, String> {
        Ok(Grant {
            nodes: self.nodes.clone(),
            ..Grant::default()
        })
    }
}
