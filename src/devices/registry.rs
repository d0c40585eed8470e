//! Turns the list of providers into command-line flags, and the flags into providers.

use std::{path::Path, sync::Arc};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, builder::PossibleValuesParser,
};
use prometheus_client::registry::Registry;

use super::{
    PROVIDERS,
    provider::{DeviceFindings, Provider, ProviderError},
    status::{FaultStatus, GpuStatus},
};

const PLUGINS_FLAG: &str = "plugins";

/// One line of [`PROVIDERS`].
#[derive(Debug)]
pub struct Registration {
    /// In `--plugins`.
    name: &'static str,
    role: Role,
    add_flags: fn(Command) -> Command,
    parse: fn(&ArgMatches) -> Result<Arc<dyn Provider>, clap::Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Plugin,
    Gpus,
    Monitor,
}

impl Registration {
    /// A provider that only hands out devices. It runs if `--plugins` names it.
    pub const fn plugin<P: Provider + Args + 'static>(name: &'static str) -> Self {
        Self {
            name,
            role: Role::Plugin,
            add_flags: P::augment_args,
            parse: |matches| Ok(Arc::new(P::from_arg_matches(matches)?)),
        }
    }

    /// A provider of GPUs. It runs by default, and the offline commands and `nodemark gpu` ask it too.
    pub const fn gpus<P: Provider + Args + 'static>(name: &'static str) -> Self {
        Self {
            role: Role::Gpus,
            ..Self::plugin::<P>(name)
        }
    }

    /// A provider that hands out nothing, and only watches its devices. It always runs, and is asked
    /// as one of GPUs is.
    pub const fn monitor<P: Provider + Args + 'static>(name: &'static str) -> Self {
        Self {
            role: Role::Monitor,
            ..Self::plugin::<P>(name)
        }
    }
}

/// Providers as the command line sets them up: with or without the plain plugins, and with or without the
/// flag `--plugins`.
#[derive(Clone, Debug)]
pub struct Providers<const WITHOUT_PLUGINS: bool, const SELECTABLE: bool>(Vec<ConfiguredProvider>);

/// For `nodemark worker`.
pub type WorkerProviders = Providers<false, true>;
/// For `nodemark features` and `nodemark labels`.
pub type OfflineProviders = Providers<true, true>;
/// For `nodemark gpu`.
pub type GpuProviders = Providers<true, false>;

#[derive(Clone, Debug)]
struct ConfiguredProvider {
    provider: Arc<dyn Provider>,
    is_selected: bool,
}

impl<const WITHOUT_PLUGINS: bool, const SELECTABLE: bool> Providers<WITHOUT_PLUGINS, SELECTABLE> {
    fn registrations() -> impl Iterator<Item = &'static Registration> {
        PROVIDERS
            .iter()
            .filter(|it| it.role != Role::Plugin || !WITHOUT_PLUGINS)
    }

    /// In the order of [`PROVIDERS`].
    pub(super) fn selected(&self) -> impl Iterator<Item = &dyn Provider> {
        self.0
            .iter()
            .filter(|it| it.is_selected)
            .map(|it| &*it.provider)
    }

    /// Clears the faults of one device or of all, and returns them.
    pub async fn clear_faults(
        &self,
        host_root: &Path,
        state_dir: &Path,
        device: Option<&str>,
    ) -> Result<Vec<FaultStatus>, ProviderError> {
        let mut cleared = Vec::new();
        for provider in self.selected().filter(|it| it.has_state(state_dir)) {
            cleared.extend(provider.clear_faults(host_root, state_dir, device).await?);
        }
        match device {
            Some(device) if cleared.is_empty() => Err(format!(
                "no GPU, MIG device or RDMA port {device} is on record; `nodemark gpu status` lists them"
            )
            .into()),
            _ => Ok(cleared.into_iter().flatten().collect()),
        }
    }
}

impl WorkerProviders {
    pub fn register_metrics(&self, registry: &mut Registry) {
        for configured in &self.0 {
            configured.provider.register_metrics(registry);
        }
    }
}

impl OfflineProviders {
    pub async fn scan(&self, host_root: &Path) -> Result<Vec<DeviceFindings>, ProviderError> {
        let mut findings = Vec::new();
        for provider in self.selected() {
            findings.push(provider.scan(host_root).await?);
        }
        Ok(findings)
    }
}

impl GpuProviders {
    /// For a command that has none of the providers' flags.
    pub fn with_default_flags() -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::new("nodemark"));
        Self::from_arg_matches(&command.try_get_matches_from(["nodemark"])?)
    }

    /// Whether a worker has saved anything about GPUs in `state_dir`.
    pub fn has_state(&self, state_dir: &Path) -> bool {
        self.selected().any(|it| it.has_state(state_dir))
    }

    pub async fn status(
        &self,
        host_root: &Path,
        state_dir: &Path,
    ) -> Result<GpuStatus, ProviderError> {
        let mut status = GpuStatus::default();
        for provider in self.selected() {
            status.extend(provider.gpu_status(host_root, state_dir).await?);
        }
        Ok(status)
    }
}

fn plugins_flag() -> Arg {
    let names = PROVIDERS
        .iter()
        .filter(|it| it.role != Role::Monitor)
        .map(|it| it.name);
    let gpus: Vec<_> = PROVIDERS
        .iter()
        .filter(|it| it.role == Role::Gpus)
        .map(|it| it.name)
        .collect();
    Arg::new(PLUGINS_FLAG)
        .long(PLUGINS_FLAG)
        .help(format!(
            "Device plugins to run; {} also gives the GPU labels",
            gpus.join(" or ")
        ))
        .value_name("LIST")
        .value_delimiter(',')
        .action(ArgAction::Append)
        .value_parser(PossibleValuesParser::new(names.chain(["none"])))
        .default_values(gpus)
}

impl<const WITHOUT_PLUGINS: bool, const SELECTABLE: bool> Args
    for Providers<WITHOUT_PLUGINS, SELECTABLE>
{
    fn augment_args(command: Command) -> Command {
        let command = command.args(SELECTABLE.then(plugins_flag));
        Self::registrations().fold(command, |command, it| (it.add_flags)(command))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const WITHOUT_PLUGINS: bool, const SELECTABLE: bool> FromArgMatches
    for Providers<WITHOUT_PLUGINS, SELECTABLE>
{
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let named = || {
            matches
                .get_many::<String>(PLUGINS_FLAG)
                .into_iter()
                .flatten()
        };
        let configure = |it: &Registration| {
            Ok(ConfiguredProvider {
                provider: (it.parse)(matches)?,
                is_selected: !SELECTABLE
                    || it.role == Role::Monitor
                    || named().any(|name| name == it.name),
            })
        };
        Self::registrations()
            .map(configure)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
