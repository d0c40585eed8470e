//! Reloads a config when its file changes. The config decides labels, so a file is applied only
//! once it has stopped changing, and no failure replaces the last good value.

use std::{io, path::Path, sync::Arc};

use tokio::{sync::watch, task::spawn_blocking, time::timeout};

use super::{
    ConfigFile, ConfigSource, Error, LiveConfig, MAX_BYTES, SETTLE, SETTLE_EMPTY, edit, is_special,
};
use crate::{
    files::{
        watch::{FileWatch, FileWriter},
        yaml,
    },
    text::escape,
};

/// Starts from `first`, which [`super::load_or_last_good`] returned for `source`, and reloads it
/// until all receivers are dropped. They wake only when something differs. Each reload, warning and
/// error is logged once, including those of `first`.
pub fn follow<T: ConfigFile>(
    source: ConfigSource,
    first: LiveConfig<T>,
) -> watch::Receiver<LiveConfig<T>> {
    log_warnings(&first.warnings, &[]);
    first.error.iter().for_each(|error| log_error(error));
    // A pipe can be read only once.
    let is_pipe = is_special(&source.path) && first.error.is_none();
    let (sender, receiver) = watch::channel(first);
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            () = reload(&source, &sender), if !is_pipe => {}
        }
    });
    receiver
}

async fn reload<T: ConfigFile>(source: &ConfigSource, sender: &watch::Sender<LiveConfig<T>>) {
    let path = &source.path;
    // The watch starts before the first read, so an edit since the initial load is not missed.
    let mut watch = FileWatch::new([path.clone()]);
    let owned = path.clone();
    if let Ok(Some(writer)) = spawn_blocking(move || FileWriter::of(&owned)).await {
        watch.add_writer(path.clone(), &writer);
    }
    loop {
        let text = read(path).await;
        let is_blank = (text.as_ref()).map_or_else(Error::is_missing, |it| it.trim().is_empty());
        let settle = if is_blank { SETTLE_EMPTY } else { SETTLE };
        if timeout(settle, watch.changed()).await.is_ok() {
            continue;
        }
        // The file is read again because a watch that polls would not have noticed a change yet.
        let again = read(path).await;
        let [before, now] = [&text, &again].map(|it| it.as_ref().map_err(ToString::to_string));
        if before == now && !watch.is_unsettled(path) {
            let last_good = sender.borrow().last_good.clone();
            let source = source.clone();
            let apply = move || edit::apply::<T>(&source, text, last_good.as_ref());
            let applied = blocking(path, apply).await;
            sender.send_if_modified(|live| update(live, applied, path));
        }
        watch.changed().await;
    }
}

async fn read(path: &Path) -> Result<String, Error> {
    let owned = path.to_owned();
    let read = move || {
        if is_special(&owned) {
            return Err(unreadable(&owned, io::Error::other("not a regular file")));
        }
        yaml::read_text(&owned, MAX_BYTES)
    };
    blocking(path, read).await
}

async fn blocking<T: Send + 'static>(
    path: &Path,
    job: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    (spawn_blocking(job).await).unwrap_or_else(|error| Err(unreadable(path, error.into())))
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    let file = path.to_string_lossy().into();
    Error::Read { file, cause }
}

/// Stores `applied` in `live`, and logs what is new. Returns whether `live` has changed.
fn update<T: PartialEq>(
    live: &mut LiveConfig<T>,
    applied: Result<LiveConfig<T>, Error>,
    path: &Path,
) -> bool {
    let mut new = applied.unwrap_or_else(|error| LiveConfig {
        error: Some(error.to_string()),
        ..live.clone()
    });
    let changed = new.value != live.value;
    if !changed {
        new.value = Arc::clone(&live.value);
    }
    match &new.error {
        Some(error) if new.error != live.error => log_error(error),
        None if changed || live.error.is_some() => {
            tracing::info!(file = %escape(&path.to_string_lossy()), "reloaded the config");
        }
        _ => {}
    }
    log_warnings(&new.warnings, &live.warnings);
    let modified = new != *live;
    *live = new;
    modified
}

fn log_error(error: &str) {
    tracing::error!("keeping the last good config: {error}");
}

fn log_warnings(warnings: &[String], logged: &[String]) {
    for warning in warnings.iter().filter(|it| !logged.contains(it)) {
        tracing::warn!("{warning}");
    }
}
