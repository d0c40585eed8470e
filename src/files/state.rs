//! A value that is saved in a versioned JSON file. A problem with that file is only ever a warning.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    blocking::{BlockingError, BlockingTask},
    read::read_file,
    write::replace_file,
};

/// The default state folder, below the host's root. It has a folder for each node.
pub const STATE_DIR: &str = "var/lib/nodemark";

/// The format's version. Raise it when an older worker would misread the file. Adding a field does
/// not need that.
const VERSION: u32 = 1;
/// The largest state file that is read, in bytes: far above what fits in a report.
const MAX_STATE_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
struct VersionedState<T> {
    version: u32,
    #[serde(default)]
    saved: T,
}

#[derive(Debug, thiserror::Error)]
enum StateFileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("its format is version {0}, and this worker reads version {VERSION}")]
    Version(u32),
    #[error(transparent)]
    Blocking(#[from] BlockingError),
}

/// A file in the state folder that holds one value. The default value is stored as no file.
pub struct StateFile<T> {
    file: PathBuf,
    /// What the file holds. `None` if it cannot be read.
    saved: Option<T>,
    task: BlockingTask<Result<T, StateFileError>>,
    /// Why the file could not be loaded. It is reported once.
    load_error: Option<String>,
}

impl<T> StateFile<T>
where
    T: Clone + Default + PartialEq + Serialize + DeserializeOwned + Send + 'static,
{
    /// Opens `file`, and returns it with the value that an earlier run saved, or else the default.
    pub async fn open(file: PathBuf) -> (Self, T) {
        let mut store = Self {
            file,
            saved: None,
            task: BlockingTask::default(),
            load_error: None,
        };
        if let Err(error) = store.run(load).await {
            let file = store.file.display();
            store.load_error = Some(format!("the values saved in {file} are ignored: {error}"));
        }
        let value = store.saved.clone().unwrap_or_default();
        (store, value)
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Why the file could not be loaded. If nobody takes this, the next [`Self::save`] returns it.
    pub fn take_load_error(&mut self) -> Option<String> {
        self.load_error.take()
    }

    /// Writes `value` unless the file has it already. Returns warnings.
    pub async fn save(&mut self, value: T) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.load_error.take());
        // If an earlier write is overdue, `run` returns that one's result, so a second call may be
        // needed.
        for _ in 0..2 {
            if self.saved.as_ref() == Some(&value) && !self.task.is_overdue() {
                break;
            }
            let value = value.clone();
            if let Err(error) = self.run(|file| write(file, &value).map(|()| value)).await {
                // This names the folder and not the file, so that the report has the warning only
                // once.
                let folder = self.file.parent().unwrap_or(&self.file).display();
                warnings.push(format!(
                    "last good values will not outlive a restart: cannot write to {folder}: {error}"
                ));
                break;
            }
        }
        warnings
    }

    async fn run(
        &mut self,
        job: impl FnOnce(&Path) -> Result<T, StateFileError> + Send + 'static,
    ) -> Result<(), StateFileError> {
        let file = self.file.clone();
        self.saved = Some(self.task.run(move || job(&file)).await??);
        Ok(())
    }
}

fn load<T: Default + DeserializeOwned>(file: &Path) -> Result<T, StateFileError> {
    let bytes = match read_file(file, MAX_STATE_BYTES) {
        Err(error) if is_not_found(&error) => return Ok(T::default()),
        bytes => bytes?,
    };
    match serde_json::from_slice::<VersionedState<IgnoredAny>>(&bytes)?.version {
        VERSION => Ok(serde_json::from_slice::<VersionedState<T>>(&bytes)?.saved),
        other => Err(StateFileError::Version(other)),
    }
}

fn write<T: Default + PartialEq + Serialize>(file: &Path, saved: &T) -> Result<(), StateFileError> {
    if *saved == T::default() {
        return match fs::remove_file(file) {
            Err(error) if !is_not_found(&error) => Err(error.into()),
            _ => Ok(()),
        };
    }
    let version = VERSION;
    let content = serde_json::to_vec(&VersionedState { version, saved })?;
    Ok(replace_file(file, &content)?)
}

fn is_not_found(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    )
}
