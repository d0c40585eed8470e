//! Which file the config comes from, and which variables and flags override it.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::Deserialize;

use super::{
    NvidiaConfig,
    error::{Error, shown},
    parse_variants,
    variables::Variables,
};
use crate::files::config::{self as config_file, ConfigSource, LastGood, LiveConfig, Loaded};

/// The most entries in the folder of named configs.
const MAX_CONFIGS: usize = 10_000;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
#[expect(clippy::doc_markdown, reason = "this is help text")]
pub struct ConfigFlags {
    /// The config file of NVIDIA's device plugin; CONFIG_FILE sets it too
    #[arg(long, value_name = "FILE", conflicts_with = "nvidia_config_dir")]
    pub(super) nvidia_config: Option<PathBuf>,
    /// Folder of NVIDIA config files, from which the Node label nvidia.com/device-plugin.config picks one; CONFIG_FILE_SRCDIR sets it too
    #[arg(long, value_name = "DIR")]
    pub(super) nvidia_config_dir: Option<PathBuf>,
    /// The file in --nvidia-config-dir for a Node without that label; DEFAULT_CONFIG sets it too [default: the one named default, or the only one; with --gpu-operator, none]
    #[arg(long, value_name = "NAME")]
    pub(super) nvidia_default_config: Option<String>,
    /// Hand out the GPUs through DRA, and not as a device plugin
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) nvidia_dra: Option<bool>,
    /// Label the GPUs, but leave it to another program to hand them out
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) nvidia_labels_only: Option<bool>,
    /// Hand out GPUs as GKE does, with device nodes and a driver mount, by /etc/nvidia/gpu_config.json
    #[arg(long)]
    pub gke: bool,
    /// Run under NVIDIA's GPU Operator: wait for its driver and toolkit, take its defaults, and leave NVML to the helper's pod
    #[arg(long, conflicts_with = "gke")]
    pub gpu_operator: bool,
    #[arg(skip = Variables::of_process())]
    pub(super) variables: Variables,
}

/// How a config is picked when nothing names one.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Fallback {
    Named,
    Single,
    Empty,
}

/// Reads the config once. `chosen` is the Node's label.
///
/// An error that a change of that label could fix is not returned as `Err`, since a worker that
/// exits would never see the change. The config is then [`NvidiaConfig::pending`], and `error` says
/// why.
pub fn load(flags: &ConfigFlags, chosen: Option<&str>) -> Result<LiveConfig<NvidiaConfig>, Error> {
    load_or_last_good(flags, chosen, None)
}

/// As [`load`], for a start after a run in which `stored` was in force. As in a running worker, it
/// stays in force if its file is now bad, or if another named config is picked and cannot be used.
pub fn load_or_last_good(
    flags: &ConfigFlags,
    chosen: Option<&str>,
    stored: Option<&LastGood>,
) -> Result<LiveConfig<NvidiaConfig>, Error> {
    let chosen = chosen.filter(|name| !name.is_empty());
    let read = flags.pick(chosen).and_then(|path| match path {
        Some(path) => Ok(config_file::load_or_last_good(&required(&path), stored)?),
        None => Ok(flags.defaults()),
    });
    let error = match read {
        Ok(live) => return flags.apply_overrides(live),
        Err(error) => error,
    };
    let is_named = |it: &&LastGood| {
        flags
            .folder()
            .is_some_and(|folder| it.is_from_folder(folder))
    };
    let substitute = match (&error, stored.filter(is_named).and_then(LastGood::restore)) {
        (Error::Variable { .. }, _) => return Err(error),
        (_, Some(last_good)) => last_good,
        (Error::NoneChosen { .. }, None) => pending(),
        (Error::NoSuchConfig { .. } | Error::File(_), None)
            if chosen.is_some() && flags.folder().is_some() =>
        {
            pending()
        }
        (_, None) => return Err(error),
    };
    flags.apply_overrides(LiveConfig {
        error: Some(error.to_string()),
        ..substitute
    })
}

pub(super) fn pending() -> LiveConfig<NvidiaConfig> {
    let mut loaded = Loaded::<NvidiaConfig>::default();
    loaded.value.pending = true;
    loaded.into()
}

pub(super) fn required(path: &Path) -> ConfigSource {
    ConfigSource {
        path: path.to_owned(),
        required: true,
    }
}

impl ConfigFlags {
    /// The folder of named configs, if there is one. `CONFIG_FILE_SRCDIR` wins over `CONFIG_FILE`:
    /// NVIDIA's pods set both, and there the file is a link into the folder.
    pub fn folder(&self) -> Option<&Path> {
        let variable = self.variables.get("CONFIG_FILE_SRCDIR").map(Path::new);
        (self.nvidia_config_dir.as_deref()).or(variable.filter(|_| self.nvidia_config.is_none()))
    }

    /// The file that applies, if any does.
    pub(super) fn pick(&self, chosen: Option<&str>) -> Result<Option<PathBuf>, Error> {
        let Some(folder) = self.folder() else {
            let variable = |name| self.variables.get(name).map(PathBuf::from);
            return Ok((self.nvidia_config.clone())
                .or_else(|| variable("CONFIG_FILE"))
                .or_else(|| variable("GFD_CONFIG_FILE")));
        };
        let names = list(folder).map_err(|cause| Error::Folder {
            folder: folder.to_owned(),
            cause,
        })?;
        Ok(self.choose(&names, chosen)?.map(|name| folder.join(name)))
    }

    /// The result is one of `names`, so that a label's text never becomes a path.
    fn choose<'a>(
        &self,
        names: &'a BTreeSet<String>,
        chosen: Option<&str>,
    ) -> Result<Option<&'a String>, Error> {
        let name = "FALLBACK_STRATEGIES";
        let usual = if self.gpu_operator {
            "empty"
        } else {
            "named,single"
        };
        let fallbacks = parse_variants(self.variables.get(name).unwrap_or(usual))
            .map_err(|cause| Error::Variable { name, cause })?;
        let available = || shown(&format!("{:?}", Vec::from_iter(names)));
        let choices = [
            ("the label nvidia.com/device-plugin.config", chosen),
            (
                "--nvidia-default-config",
                self.nvidia_default_config.as_deref(),
            ),
            ("DEFAULT_CONFIG", self.variables.get("DEFAULT_CONFIG")),
        ];
        for (by, name) in choices {
            if let Some(name) = name.filter(|name| !name.is_empty()) {
                return names
                    .get(name)
                    .map(Some)
                    .ok_or_else(|| Error::NoSuchConfig {
                        by,
                        name: name.to_owned(),
                        available: available(),
                    });
            }
        }
        let fallback = fallbacks.iter().find_map(|fallback| match fallback {
            Fallback::Named => names.get("default").map(Some),
            Fallback::Single => (names.len() == 1).then(|| names.first()),
            Fallback::Empty => Some(None),
        });
        fallback.ok_or_else(|| Error::NoneChosen {
            available: available(),
        })
    }

    /// Whether `stored` is from the file that applies.
    pub fn picks(&self, chosen: Option<&str>, stored: &LastGood) -> bool {
        matches!(self.pick(chosen), Ok(Some(path)) if stored.is_from(&path))
    }

    /// The config that `stored` gives, with the overrides.
    pub fn restore(&self, stored: &LastGood) -> Option<LiveConfig<NvidiaConfig>> {
        self.apply_overrides(stored.restore()?).ok()
    }

    /// The config when no file applies. Among named configs that is a choice like any other, so it
    /// is stored, as an empty text under the folder's path.
    pub(super) fn defaults(&self) -> LiveConfig<NvidiaConfig> {
        LiveConfig {
            last_good: self.folder().map(|folder| LastGood::new(folder, "")),
            ..Loaded::default().into()
        }
    }

    /// Overrides a file's config with the variables and flags.
    pub(super) fn apply_overrides(
        &self,
        mut live: LiveConfig<NvidiaConfig>,
    ) -> Result<LiveConfig<NvidiaConfig>, Error> {
        let config = Arc::make_mut(&mut live.value);
        self.variables.apply(config, self.gpu_operator)?;
        config.gke = self.gke;
        config.flags.labels_only = self.nvidia_labels_only.unwrap_or(config.flags.labels_only);
        config.flags.dra = self.nvidia_dra.unwrap_or(config.flags.dra);
        live.warnings.extend(config.warnings());
        Ok(live)
    }
}

/// The files in `folder`, without the entries that the kubelet keeps in a ConfigMap's mount.
fn list(folder: &Path) -> io::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for (count, entry) in fs::read_dir(folder)?.enumerate() {
        if count == MAX_CONFIGS {
            return Err(io::Error::other(format!("more than {MAX_CONFIGS} entries")));
        }
        let entry = entry?;
        if let Ok(name) = entry.file_name().into_string()
            && !name.starts_with("..")
            && !entry.path().is_dir()
        {
            names.insert(name);
        }
    }
    Ok(names)
}
