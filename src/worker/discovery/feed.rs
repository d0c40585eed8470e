//! The task that each source has: read, weigh, save, tell, wait for a reason to read again.
//!
//! It saves before it tells, so that whatever has been reported outlives a crash.

use std::{
    future,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc, watch},
    time::{Instant, sleep},
};

use super::{
    Host,
    compose::Findings,
    dropin::{Boot, BootGrace, Content, Entry, Folder, Known, Listing, Saved, Unlisted},
    recall::LastGood,
    source::Source,
};
use crate::{
    files::{
        config::Live,
        watch::{Watch, Writer},
    },
    worker::{
        config::WorkerConfig,
        errand::{self, Errand},
        store::Store,
    },
};

/// What a source found, and the config under which it did.
pub struct News {
    pub source: &'static str,
    pub config: Arc<WorkerConfig>,
    pub findings: Findings,
}

/// A source's ties to the rest.
pub struct Feed {
    pub host: Arc<Host>,
    pub state_dir: PathBuf,
    pub config: watch::Receiver<Live<WorkerConfig>>,
    /// Asks for a pass.
    pub wake: Arc<Notify>,
    pub news: mpsc::Sender<News>,
}

impl Feed {
    fn state_file(&self, source: &str) -> PathBuf {
        self.state_dir.join(format!("discovery/{source}.json"))
    }

    pub async fn follow_source(mut self, source: &'static Source) {
        let (mut store, mut last_good) =
            Store::<LastGood>::open(self.state_file(source.name)).await;
        let mut errand = Errand::default();
        loop {
            let config = Arc::clone(&self.config.borrow_and_update().value);
            let mut findings = if config.core.reads(source.name) {
                let (host, config) = (Arc::clone(&self.host), Arc::clone(&config));
                let remembered = last_good.features();
                let read = errand.run(move || source.read(&host, &config, &remembered));
                let attempts = read.await.unwrap_or_else(|e| source.failed(&e.to_string()));
                last_good.weigh(attempts, store.file())
            } else {
                last_good = LastGood::default();
                errand.discard_late();
                Findings::default()
            };
            findings
                .warnings
                .extend(store.save(last_good.clone()).await);
            self.tell(source.name, config, findings).await;
            self.wait(&mut errand, future::pending()).await;
        }
    }

    pub async fn follow_folder<T: Content>(mut self) {
        let path = T::folder(&self.host);
        let mut watch = FolderWatch::new(path.clone(), Vec::new());
        let (mut store, saved) = Store::<Saved>::open(self.state_file(T::SOURCE)).await;
        let mut folder = restore::<T>(&path, saved).await;
        let grace_file = self.state_file(&format!("{}-boot", T::SOURCE));
        let (mut grace_store, grace) = Store::<BootGrace>::open(grace_file).await;
        let root = self.host.root.clone();
        let boot = Errand::default().run(move || Boot::read(&root)).await;
        folder.resume_grace(grace, boot.unwrap_or_default(), Instant::now());
        let mut errand = Errand::default();
        loop {
            let config = Arc::clone(&self.config.borrow_and_update().value);
            let mut findings = if T::is_on(&config) {
                let (path, known) = (path.clone(), folder.known());
                let finds_writers = !watch.knows_writers;
                let read = errand.run(move || list(&path, &known, finds_writers)).await;
                let read = read.unwrap_or_else(|e| Err(Unlisted::Failed(e.to_string())));
                let listing = read.map(|(mut listing, writers)| {
                    watch.add_writers(writers);
                    watch.mark_unsettled(&mut listing);
                    if watch.cover(&listing.subfolders) {
                        self.wake.notify_one();
                    }
                    listing
                });
                folder.weigh(listing, store.file(), Instant::now())
            } else {
                folder.forget();
                errand.discard_late();
                Findings::default()
            };
            let valid_for = findings.valid_for;
            (findings.warnings).extend(grace_store.save(folder.saved_grace()).await);
            findings.warnings.extend(store.save(folder.saved()).await);
            self.tell(T::SOURCE, config, findings).await;
            let own_news = async {
                tokio::select! {
                    _ = watch.watch.changed() => {}
                    () = sleep_for(valid_for) => {}
                }
            };
            self.wait(&mut errand, own_news).await;
        }
    }

    async fn tell(&self, source: &'static str, config: Arc<WorkerConfig>, findings: Findings) {
        let news = News {
            source,
            config,
            findings,
        };
        // The receiver goes only together with this task.
        let _ = self.news.send(news).await;
    }

    /// Reasons to read that come while a read is overdue are left waiting until it has ended.
    async fn wait<T: Send + 'static>(
        &mut self,
        errand: &mut Errand<T>,
        own_news: impl Future<Output = ()>,
    ) {
        let overdue = errand.is_overdue();
        tokio::select! {
            () = self.wake.notified(), if !overdue => {}
            () = own_news, if !overdue => {}
            () = errand.caught_up() => {}
            Ok(()) = self.config.changed() => {
                if overdue {
                    self.wake.notify_one();
                }
            }
        }
    }
}

type Writers = Vec<(PathBuf, Writer)>;

/// Reads `folder`, and with `finds_writers` also who has its files open. Blocks.
fn list<T: Content>(
    folder: &Path,
    known: &Known<T>,
    finds_writers: bool,
) -> Result<(Listing<T>, Writers), Unlisted> {
    let listing = Listing::read(folder, known)?;
    let names = listing.entries.keys().filter(|_| finds_writers);
    let writers = (names.map(|name| folder.join(name)))
        .filter_map(|path| Writer::of(&path).map(|writer| (path, writer)))
        .collect();
    Ok((listing, writers))
}

/// Compiling saved rules takes a while, so it happens off the runtime.
async fn restore<T: Content>(path: &Path, saved: Saved) -> Folder<T> {
    let (owned, now) = (path.to_owned(), Instant::now());
    let restored = errand::finish(move || Folder::new(owned, saved, now)).await;
    restored.unwrap_or_else(|_| Folder::new(path.to_owned(), Saved::new(), now))
}

/// Sleeps for `duration`, or for good.
pub async fn sleep_for(duration: Option<Duration>) {
    match duration {
        Some(duration) => sleep(duration).await,
        None => future::pending().await,
    }
}

/// Watches a folder and its subfolders.
struct FolderWatch {
    folder: PathBuf,
    subfolders: Vec<PathBuf>,
    watch: Watch,
    /// Whether `watch` has been told of the writers that came before it.
    knows_writers: bool,
}

impl FolderWatch {
    fn new(folder: PathBuf, subfolders: Vec<PathBuf>) -> Self {
        let below = subfolders.iter().map(|name| folder.join(name));
        Self {
            watch: Watch::new(below.chain([folder.clone()])),
            folder,
            subfolders,
            knows_writers: false,
        }
    }

    fn add_writers(&mut self, writers: Writers) {
        for (path, writer) in writers {
            self.watch.add_writer(path, &writer);
        }
        self.knows_writers = true;
    }

    /// True if `subfolders` were not the ones watched, so that a change may have been missed.
    fn cover(&mut self, subfolders: &[PathBuf]) -> bool {
        let differ = self.subfolders != subfolders;
        if differ {
            *self = Self::new(self.folder.clone(), subfolders.to_vec());
        }
        differ
    }

    fn mark_unsettled<T>(&self, listing: &mut Listing<T>) {
        for (name, entry) in &mut listing.entries {
            let path = self.folder.join(name);
            if !listing.subfolders.contains(name) && self.watch.is_unsettled(&path) {
                let open = self.watch.is_being_written(&path);
                *entry = Entry::Unsettled { open };
            }
        }
    }
}
