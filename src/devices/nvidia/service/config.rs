//! Which config is in force: the one that the Node's label picks, unless a pause holds it back.

use std::{path::Path, sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use crate::{
    devices::{
        admin_choices::AdminChoices,
        nvidia::config::{self, ConfigFlags, NvidiaConfig},
    },
    files::{
        channel::send_if_changed,
        config::LiveConfig,
        saved_config::{self, SavedConfig},
    },
};

/// How long a worker with no saved choice of config waits for the master, before it offers the GPUs
/// by the default one.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ConfigSelector {
    flags: ConfigFlags,
    newest: watch::Receiver<LiveConfig<NvidiaConfig>>,
    /// What a pause keeps. `None` while there has only been a stand-in.
    in_force: Option<LiveConfig<NvidiaConfig>>,
    store: SavedConfig,
    choices: watch::Receiver<AdminChoices>,
    name: watch::Sender<Option<String>>,
    /// Since when it has waited for the master to say which named config applies.
    awaits_choice_since: Option<Instant>,
}

/// The configs at one moment.
pub struct SelectedConfig {
    /// Labels follow this one even in a pause: the master then writes none, and `plan` shows them.
    pub newest: LiveConfig<NvidiaConfig>,
    /// The one by which GPUs are offered.
    pub in_force: Arc<NvidiaConfig>,
}

impl ConfigSelector {
    /// Fails if the config is bad, and no good version of it is saved.
    pub async fn start(
        flags: ConfigFlags,
        state_dir: &Path,
        choices: watch::Receiver<AdminChoices>,
    ) -> Result<Self, config::Error> {
        let choice = choices.borrow().clone();
        let (store, stored) = saved_config::open(state_dir, config::SAVED_NAME).await;
        let first = config::load_or_last_good(&flags, choice.config_name(), stored.as_ref())?;
        let name = watch::Sender::new(choice.config_name().map(str::to_owned));
        let awaits_choice = flags.folder().is_some() && !choice.is_known();
        Ok(Self {
            newest: config::follow(flags.clone(), first, name.subscribe()),
            in_force: stored
                .filter(|_| !awaits_choice)
                .and_then(|it| flags.restore(&it)),
            awaits_choice_since: awaits_choice.then(Instant::now),
            flags,
            store,
            choices,
            name,
        })
    }

    pub fn newest(&self) -> Arc<NvidiaConfig> {
        self.newest.borrow().value.clone()
    }

    pub fn choices(&self) -> AdminChoices {
        self.choices.borrow().clone()
    }

    /// Whether it is known which named config applies.
    pub fn is_chosen(&self) -> bool {
        self.awaits_choice_since.is_none()
    }

    /// While the offer waits for the master's choice, when that ends.
    pub fn waits_until(&self) -> Option<Instant> {
        let end = self.awaits_choice_since? + CHOICE_TIMEOUT;
        (Instant::now() < end).then_some(end)
    }

    /// Waits for a change of the config or of the admins' choices. Cancel-safe.
    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.newest.changed() => {}
            Ok(()) = self.choices.changed() => self.choose(),
            else => std::future::pending().await,
        }
    }

    fn choose(&mut self) {
        let choice = self.choices.borrow_and_update().clone();
        send_if_changed(&self.name, choice.config_name().map(str::to_owned));
        // On the first choice the config is loaded here. The follower would go on giving the
        // default one for a moment, and labels would flap.
        if self.awaits_choice_since.take().is_none() {
            return;
        }
        // The default config was only a stand-in, so it does not count as the last good version of
        // the chosen one.
        let (flags, stand_in) = (&self.flags, self.newest.borrow().last_good.clone());
        let earlier = stand_in.filter(|it| flags.picks(choice.config_name(), it));
        if let Ok(first) = config::load_or_last_good(flags, choice.config_name(), earlier.as_ref())
        {
            self.newest = config::follow(flags.clone(), first, self.name.subscribe());
        }
    }

    /// Saves the config that is in force, and returns both.
    pub async fn select(&mut self) -> SelectedConfig {
        let mut newest = self.newest.borrow_and_update().clone();
        let held = self
            .in_force
            .take()
            .filter(|_| self.choices.borrow().paused);
        let in_force = held.unwrap_or_else(|| newest.clone());
        if in_force.value != newest.value {
            let warning = "a change of the NVIDIA config waits for `nodemark admin resume`";
            newest.warnings.push(warning.into());
        }
        (newest.warnings).extend(self.store.save(in_force.last_good.clone()).await);
        let value = in_force.value.clone();
        self.in_force = Some(in_force).filter(|it| self.is_chosen() && !it.value.pending);
        SelectedConfig {
            newest,
            in_force: value,
        }
    }
}
