//! The task that each source has: read, fill in last good values, save, send, and wait for a reason
//! to read again.
//!
//! It saves before it sends, so that whatever has been reported survives a crash.

use std::{
    future,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep},
};

use super::{
    Host,
    dropin::{
        Boot, BootGrace, DropInFile, DropInFolder, FolderLocation, FolderWatch, KnownTexts,
        Listing, ListingError, SavedTexts, Writers,
    },
    findings::Findings,
    last_good::LastGoodSets,
    source::FeatureSource,
};
use crate::{
    files::{
        blocking::{self, BlockingTask},
        state::StateFile,
        watch::FileWriter,
    },
    worker::config::{ConfigUpdates, WorkerConfig},
};

/// What a source found, and the config under which it did.
pub struct SourceUpdate {
    pub source: &'static str,
    pub config: Arc<WorkerConfig>,
    pub findings: Findings,
}

/// What a source's task needs, and the channels that join it to the others.
pub struct SourceTask {
    pub host: Arc<Host>,
    pub state_dir: PathBuf,
    pub config: ConfigUpdates,
    /// Notified when the source should be read again.
    pub wake: Arc<Notify>,
    pub updates: mpsc::Sender<SourceUpdate>,
}

impl SourceTask {
    fn state_file(&self, source: &str) -> PathBuf {
        self.state_dir.join(format!("discovery/{source}.json"))
    }

    pub async fn follow_source(mut self, source: &'static FeatureSource) {
        let (mut store, mut last_good) =
            StateFile::<LastGoodSets>::open(self.state_file(source.name)).await;
        let mut task = BlockingTask::default();
        loop {
            let config = Arc::clone(&self.config.borrow_and_update().value);
            let mut findings = if config.core.reads(source.name) {
                let (host, config) = (Arc::clone(&self.host), Arc::clone(&config));
                let remembered = last_good.features();
                let read = task.run(move || source.read(&host, &config, &remembered));
                let attempts = read.await.unwrap_or_else(|e| source.failed(&e.to_string()));
                last_good.update(attempts, store.file())
            } else {
                last_good = LastGoodSets::default();
                task.discard_late();
                Findings::default()
            };
            findings
                .warnings
                .extend(store.save(last_good.clone()).await);
            self.send(source.name, config, findings).await;
            self.wait(&mut task, future::pending()).await;
        }
    }

    pub async fn follow_folder<T: DropInFile>(mut self, location: FolderLocation) {
        let FolderLocation { name, path } = location;
        let mut watch = FolderWatch::new(path.clone(), Vec::new());
        let (mut store, saved) = StateFile::<SavedTexts>::open(self.state_file(name)).await;
        let mut folder = restore::<T>(&path, saved).await;
        let grace_file = self.state_file(&format!("{name}-boot"));
        let (mut grace_store, grace) = StateFile::<BootGrace>::open(grace_file).await;
        let root = self.host.root.clone();
        let boot = BlockingTask::default().run(move || Boot::read(&root)).await;
        folder.resume_grace(grace, boot.unwrap_or_default(), Instant::now());
        let mut task = BlockingTask::default();
        loop {
            let config = Arc::clone(&self.config.borrow_and_update().value);
            let mut findings = if T::is_on(&config) {
                let (path, known) = (path.clone(), folder.known());
                let with_writers = !watch.knows_writers;
                let read = task.run(move || list(&path, &known, with_writers)).await;
                let read = read.unwrap_or_else(|e| Err(ListingError::Failed(e.to_string())));
                let listing = read.map(|(mut listing, writers)| {
                    watch.add_writers(writers);
                    watch.mark_unsettled(&mut listing);
                    if watch.set_subfolders(&listing.subfolders) {
                        self.wake.notify_one();
                    }
                    listing
                });
                folder.update(listing, store.file(), Instant::now())
            } else {
                folder.forget();
                task.discard_late();
                Findings::default()
            };
            let valid_for = findings.valid_for;
            (findings.warnings).extend(grace_store.save(folder.saved_grace()).await);
            findings.warnings.extend(store.save(folder.saved()).await);
            self.send(name, config, findings).await;
            let own_change = async {
                tokio::select! {
                    _ = watch.watch.changed() => {}
                    () = sleep_for(valid_for) => {}
                }
            };
            self.wait(&mut task, own_change).await;
        }
    }

    async fn send(&self, source: &'static str, config: Arc<WorkerConfig>, findings: Findings) {
        let update = SourceUpdate {
            source,
            config,
            findings,
        };
        // The receiver is dropped only together with this task.
        let _ = self.updates.send(update).await;
    }

    /// Waits until the source should be read again. While a read is overdue, wake-ups stay pending
    /// until that read has ended.
    async fn wait<T: Send + 'static>(
        &mut self,
        task: &mut BlockingTask<T>,
        own_change: impl Future<Output = ()>,
    ) {
        let overdue = task.is_overdue();
        tokio::select! {
            () = self.wake.notified(), if !overdue => {}
            () = own_change, if !overdue => {}
            () = task.overdue_ended() => {}
            Ok(()) = self.config.changed() => {
                if overdue {
                    self.wake.notify_one();
                }
            }
        }
    }
}

/// Reads `folder`, and with `with_writers` also who has its files open. Blocks.
fn list<T: DropInFile>(
    folder: &Path,
    known: &KnownTexts<T>,
    with_writers: bool,
) -> Result<(Listing<T>, Writers), ListingError> {
    let listing = Listing::read(folder, known)?;
    let names = listing.entries.keys().filter(|_| with_writers);
    let writers = (names.map(|name| folder.join(name)))
        .filter_map(|path| FileWriter::of(&path).map(|writer| (path, writer)))
        .collect();
    Ok((listing, writers))
}

/// Compiling saved rules takes a while, so it happens off the runtime.
async fn restore<T: DropInFile>(path: &Path, saved: SavedTexts) -> DropInFolder<T> {
    let (owned, now) = (path.to_owned(), Instant::now());
    let restored = blocking::run_to_end(move || DropInFolder::new(owned, saved, now)).await;
    restored.unwrap_or_else(|_| DropInFolder::new(path.to_owned(), SavedTexts::new(), now))
}

/// Sleeps for `duration`, or forever.
pub async fn sleep_for(duration: Option<Duration>) {
    match duration {
        Some(duration) => sleep(duration).await,
        None => future::pending().await,
    }
}
