//! What the GPU Operator's validator has found, which it writes to two files on the host.

use std::{
    future,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{sync::watch, time::timeout};

use crate::{
    files::{
        channel::send_if_changed,
        dir::{Dir, optional},
        root::Root,
        watch::FileWatch,
    },
    text::escape,
};

const FOLDER: &str = "/run/nvidia/validations";
pub const DRIVER_READY: &str = "run/nvidia/validations/driver-ready";
const TOOLKIT_READY: &str = "run/nvidia/validations/toolkit-ready";
/// A read that fails, and a new mount, raise no event.
const REREAD: Duration = Duration::from_secs(15);

/// The host folders that hold the driver's files, and its `dev` folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverRoots {
    pub driver: String,
    pub dev: String,
}

/// Whether the driver and the toolkit are ready. Each error says what is being waited for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Readiness {
    pub driver: Result<DriverRoots, String>,
    toolkit: Result<(), String>,
}

impl Readiness {
    fn read(host_root: &Path) -> Self {
        let text = |file| match optional(Dir::root(host_root).text(file)) {
            Ok(Some(text)) => Ok(text),
            Ok(None) => Err(format!("the GPU Operator has not written /{file}")),
            Err(error) => Err(escape(&error.to_string())),
        };
        Self {
            driver: text(DRIVER_READY).and_then(|text| roots(&text)),
            toolkit: text(TOOLKIT_READY).map(drop),
        }
    }
}

/// NVIDIA's pods have a shell read the file, so the last line for a key counts.
fn roots(text: &str) -> Result<DriverRoots, String> {
    let value = |key| {
        let mut pairs = text.lines().rev().filter_map(|line| line.split_once('='));
        let (_, value) = pairs.find(|(name, _)| name.trim() == key)?;
        Some(value.trim().trim_matches(['"', '\''])).filter(|value| !value.is_empty())
    };
    let path = |key, default| {
        let path = value(key).or(default).filter(|path| path.starts_with('/'));
        path.ok_or_else(|| format!("/{DRIVER_READY} gives no absolute path as {key}"))
    };
    let driver = path("NVIDIA_DRIVER_ROOT", None)?;
    Ok(DriverRoots {
        driver: driver.into(),
        dev: path("NVIDIA_DEV_ROOT", Some(driver))?.into(),
    })
}

/// Keeps it current until the receivers are dropped. Nothing below the driver's root is watched.
pub fn follow(host_root: PathBuf) -> watch::Receiver<Readiness> {
    let mut watch = FileWatch::new([Root(host_root.clone()).locate(FOLDER)]);
    let (sender, receiver) = watch::channel(Readiness::read(&host_root));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = sender.closed() => return,
                _ = timeout(REREAD, watch.changed()) => {}
            }
            send_if_changed(&sender, Readiness::read(&host_root));
        }
    });
    receiver
}

/// Whether the operator lets the worker offer GPUs.
pub struct OperatorGate {
    /// `None` without an operator, and then the gate is always open.
    readiness: Option<watch::Receiver<Readiness>>,
    /// What the worker is waiting for. `None` while the gate is open.
    pub blocked_by: Option<String>,
    /// Whether it has ever been open.
    pub has_opened: bool,
    /// The driver's folders, as the operator last named them.
    pub roots: Option<DriverRoots>,
}

impl OperatorGate {
    pub fn new(readiness: Option<watch::Receiver<Readiness>>) -> Self {
        Self {
            has_opened: readiness.is_none(),
            readiness,
            blocked_by: None,
            roots: None,
        }
    }

    /// Cancel-safe.
    pub async fn changed(&mut self) {
        if let Some(readiness) = &mut self.readiness
            && readiness.changed().await.is_ok()
        {
            return;
        }
        future::pending::<()>().await;
    }

    /// Brings the fields up to date.
    pub fn refresh(&mut self) {
        let Some(readiness) = &mut self.readiness else {
            return;
        };
        let Readiness { driver, toolkit } = readiness.borrow_and_update().clone();
        let driver = driver.map(|roots| self.roots = Some(roots));
        self.blocked_by = driver.and(toolkit).err();
        self.has_opened |= self.blocked_by.is_none();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roots_are_read_as_a_shell_would_or_the_file_is_refused() {
        let read = |text: &str| roots(text).map(|it| format!("{} {}", it.driver, it.dev));
        let written = "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/run/nvidia/driver\n\
            DRIVER_ROOT_CTR_PATH=/driver-root\nNVIDIA_DEV_ROOT=/\nDEV_ROOT_CTR_PATH=/host\n";
        assert_eq!(read(written).unwrap(), "/run/nvidia/driver /");
        let typed = "NVIDIA_DRIVER_ROOT=/a\r\nNVIDIA_DRIVER_ROOT=\"/b=c\"\r\n#NVIDIA_DRIVER_ROOT=/d\r\nNVIDIA_DEV_ROOT=";
        assert_eq!(read(typed).unwrap(), "/b=c /b=c");
        for (bad, key) in [
            ("", "NVIDIA_DRIVER_ROOT"),
            ("NVIDIA_DRIVER_ROOT=driver", "NVIDIA_DRIVER_ROOT"),
            ("NVIDIA_DRIVER_ROOT=/\nNVIDIA_DEV_ROOT=.", "NVIDIA_DEV_ROOT"),
        ] {
            assert!(read(bad).unwrap_err().ends_with(key), "{bad}");
        }
    }
}
