//! Time is paused: it moves only when the follower has nothing to do but wait.

mod edits;

use std::{
    fs::{self, File},
    io::Write as _,
    os::unix::fs::symlink,
    sync::Arc,
    time::SystemTime,
};

use tempfile::{TempDir, tempdir};
use tokio::{runtime::Handle, sync::watch::Receiver, time::timeout};

use super::*;
use crate::gocompat::duration::GoDuration;

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    core: TestCore,
    sources: TestSources,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct TestCore {
    sleep_interval: GoDuration,
    sources: Vec<String>,
    no_publish: bool,
    klog: Ignored,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
struct TestSources {
    pci: TestBus,
    usb: Option<TestBus>,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct TestBus {
    device_class_whitelist: Vec<String>,
}

impl Default for TestBus {
    fn default() -> Self {
        let device_class_whitelist = vec!["03".into()];
        Self {
            device_class_whitelist,
        }
    }
}

impl ConfigFile for Config {
    fn mistakes(&self) -> Vec<String> {
        let unknown = self.core.sources.iter().filter(|name| *name != "pci");
        unknown.map(|name| format!("no source {name}")).collect()
    }
}

fn start(source: &ConfigSource) -> LiveConfig<Config> {
    load_or_last_good(source, None).unwrap()
}

/// An optional config file that is not there yet.
fn source() -> (TempDir, ConfigSource) {
    let folder = tempdir().unwrap();
    let source = ConfigSource {
        path: folder.path().join("conf"),
        required: false,
    };
    (folder, source)
}

fn text(seconds: i64) -> String {
    format!("core:\n  sleepInterval: {seconds}s\n")
}

/// The warnings for `text`, without the file's name.
fn warnings(text: &str) -> Vec<String> {
    let (_folder, source) = source();
    fs::write(&source.path, text).unwrap();
    let name = format!("{}:", source.path.display());
    let warnings = load::<Config>(&source).unwrap().warnings;
    warnings.iter().map(|it| it.replace(&name, "")).collect()
}

struct TestReceiver(Receiver<LiveConfig<Config>>);

impl TestReceiver {
    /// Starts on a file that says one second.
    async fn start(source: &ConfigSource) -> Self {
        fs::write(&source.path, text(1)).unwrap();
        let mut follower = Self(follow(source.clone(), start(source)));
        assert!(follower.is_quiet_for(60).await);
        follower
    }

    async fn is_quiet_for(&mut self, seconds: u64) -> bool {
        (timeout(Duration::from_secs(seconds), self.0.changed()).await).is_err()
    }

    /// Waits for the config to change to `seconds`, and returns its error.
    async fn becomes(&mut self, seconds: i64) -> Option<String> {
        assert!(!self.is_quiet_for(60).await, "nothing changed");
        let live = self.0.borrow_and_update();
        assert_eq!(
            live.value.core.sleep_interval,
            GoDuration::from_secs(seconds)
        );
        live.error.clone()
    }
}

#[test]
fn no_file_or_an_empty_one_is_the_default_unless_the_user_named_a_missing_one() {
    let (_folder, mut source) = source();
    assert_eq!(load::<Config>(&source).unwrap(), Loaded::default());
    source.required = true;
    let error = load::<Config>(&source).unwrap_err().to_string();
    assert!(
        error.contains("conf: cannot read it: No such file"),
        "{error}"
    );
    let file = File::create(&source.path).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(load::<Config>(&source).unwrap(), Loaded::default());
}

#[test]
fn a_start_during_a_rewrite_does_not_take_the_file_for_empty() {
    let (_folder, source) = source();
    let mut file = File::create(&source.path).unwrap();
    let loading = thread::spawn(move || load::<Config>(&source));
    thread::yield_now();
    file.write_all(text(1).as_bytes()).unwrap();
    let config = loading.join().unwrap().unwrap().value;
    assert_eq!(config.core.sleep_interval, GoDuration::from_secs(1));
}

#[test]
fn a_misspelt_or_misplaced_key_points_to_the_nearest_real_key() {
    let pci = "sources.pci.deviceClassWhitelist";
    for (text, path, nearest) in [
        (
            "core: {sleepIntervl: 1s}",
            "core.sleepIntervl",
            "core.sleepInterval",
        ),
        ("sleepInterval: 1s", "sleepInterval", "core.sleepInterval"),
        ("source: {}", "source", "sources"),
        (
            "core: {deviceClassWhitelist: []}",
            "core.deviceClassWhitelist",
            pci,
        ),
        (
            "core: {deviceClassWhitlist: []}",
            "core.deviceClassWhitlist",
            pci,
        ),
        (
            "sources: {usb: {classes: []}}",
            "sources.usb.classes",
            "sources.usb.deviceClassWhitelist",
        ),
    ] {
        let expected = format!("1: {path}: unknown key; the nearest real one is {nearest}");
        assert_eq!(warnings(text), [expected]);
    }
    assert!(warnings("core.sleepInterval: 1s")[0].ends_with("as nested keys"));
    assert!(warnings("core: {klog: {v: 3, any: [a]}, sources: }").is_empty());
}

#[test]
fn a_list_with_no_value_is_empty_and_anything_else_has_its_default() {
    let pci = |text: &str| {
        let loaded = parse::<Config>("f", text.as_bytes()).unwrap().unwrap();
        loaded.value.sources.pci.device_class_whitelist
    };
    for blank in ["", "~", "null"] {
        let list = format!("sources: {{pci: {{DeviceClassWhitelist: {blank}}}}}");
        assert_eq!(pci(&list), [""; 0]);
        assert_eq!(pci(&format!("sources: {{pci: {blank}}}")), ["03"]);
    }
}

#[test]
fn what_may_not_be_read_as_it_was_meant_is_a_warning() {
    for (text, part) in [
        ("core: {sources: [0300]}", "0300 is taken as 192, as in NFD"),
        (
            "sources: {pci: {deviceClassWhitelist: }}",
            "it is an empty list",
        ),
        ("core: {noPublish: }", "has no value, so it has its default"),
        ("core: {}\ncore: {}", "2: core: is written twice"),
        ("core:\n---\nsources:", "3: only the first document"),
    ] {
        let warnings = warnings(text);
        assert!(
            warnings.len() == 1 && warnings[0].contains(part),
            "{warnings:?}"
        );
    }
}

#[test]
fn durations_are_read_as_go_reads_them() {
    let in_file = |text: &str| {
        let documents = yaml::parse("f", text.as_bytes())?;
        documents[0].decode::<GoDuration>().map(|it| it.value)
    };
    for (text, nanos) in [
        ("60s", 60_000_000_000),
        ("1h30m", 5_400_000_000_000),
        ("+1.5s", 1_500_000_000),
        (".5ms1.µs2ns", 501_002),
        ("2562047h47m16.854775807s", i64::MAX.unsigned_abs()),
        ("60", 60),
        ("1e9", 1_000_000_000),
    ] {
        let expected = Some(Duration::from_nanos(nanos));
        assert_eq!(in_file(text).unwrap().positive(), expected, "{text}");
    }
    for text in ["0", "0s", "-1", "-1m30s"] {
        assert_eq!(in_file(text).unwrap().positive(), None, "{text}");
    }
    for text in [
        "s", ".s", "1d", "1 s", "1s2", "1.2.3s", "1m-1s", "2562048h", "[1s]", "''",
    ] {
        assert!(in_file(text).is_err(), "{text}");
    }
    assert!("60".parse::<GoDuration>().is_err());
}

#[tokio::test(start_paused = true)]
async fn an_edit_between_load_and_follow_is_not_lost() {
    let (_folder, source) = source();
    let first = start(&source);
    fs::write(&source.path, text(2)).unwrap();
    assert_eq!(TestReceiver(follow(source, first)).becomes(2).await, None);
}

#[tokio::test(start_paused = true)]
async fn an_optional_file_may_come_later_with_its_folder() {
    let (folder, mut source) = source();
    source.path = folder.path().join("etc/conf");
    let mut follower = TestReceiver(follow(source.clone(), start(&source)));
    assert!(follower.is_quiet_for(60).await);
    fs::create_dir(folder.path().join("etc")).unwrap();
    fs::write(&source.path, text(2)).unwrap();
    assert_eq!(follower.becomes(2).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_bad_edit_keeps_the_last_good_value_until_a_good_one() {
    let (_folder, source) = source();
    let mut follower = TestReceiver::start(&source).await;
    let before = Arc::clone(&follower.0.borrow().value);
    fs::write(&source.path, "core:\n  sleepInterval: soon").unwrap();
    let error = follower.becomes(1).await.unwrap();
    assert!(
        error.contains("conf:2: core.sleepInterval: expected a duration"),
        "{error}"
    );
    fs::write(&source.path, text(1)).unwrap();
    assert_eq!(follower.becomes(1).await, None);
    assert!(Arc::ptr_eq(&before, &follower.0.borrow().value));
}

#[tokio::test(start_paused = true)]
async fn receivers_wake_only_when_something_differs() {
    let (_folder, source) = source();
    let mut follower = TestReceiver::start(&source).await;
    let before = Arc::clone(&follower.0.borrow().value);
    fs::write(&source.path, text(1)).unwrap();
    assert!(follower.is_quiet_for(60).await);
    let commented = text(1) + "# a comment";
    fs::write(&source.path, &commented).unwrap();
    assert_eq!(follower.becomes(1).await, None);
    let live = follower.0.borrow();
    assert!(Arc::ptr_eq(&before, &live.value));
    assert_eq!(
        live.last_good,
        Some(LastGood::new(&source.path, &commented))
    );
}

#[tokio::test(start_paused = true)]
async fn an_unknown_key_is_a_warning_in_the_first_file_and_an_error_in_an_edit() {
    let (_folder, source) = source();
    let mut follower = TestReceiver(follow(source.clone(), start(&source)));
    fs::write(&source.path, text(1) + "old: a").unwrap();
    assert_eq!(follower.becomes(1).await, None);
    assert_eq!(follower.0.borrow().warnings.len(), 1);
    fs::write(&source.path, text(2) + "old: a\nnew: b").unwrap();
    assert!(
        follower
            .becomes(1)
            .await
            .unwrap()
            .contains("4: new: unknown key")
    );
    fs::write(&source.path, text(2) + "old: a").unwrap();
    assert_eq!(follower.becomes(2).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_start_on_the_stored_config_ends_when_the_file_is_fixed() {
    let (_folder, source) = source();
    fs::write(&source.path, "core: [").unwrap();
    let stored = LastGood::new(&source.path, &text(1));
    let first = load_or_last_good(&source, Some(&stored)).unwrap();
    assert!(first.error.is_some());
    let mut follower = TestReceiver(follow(source.clone(), first));
    assert!(follower.is_quiet_for(60).await);
    fs::write(&source.path, text(2)).unwrap();
    assert_eq!(follower.becomes(2).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_start_while_a_writer_has_the_file_open_runs_on_the_stored_config() {
    let (_folder, source) = source();
    let mut file = File::create(&source.path).unwrap();
    file.write_all(b"core:\n").unwrap();
    let stored = LastGood::new(&source.path, &text(1));
    let first = load_or_last_good::<Config>(&source, Some(&stored)).unwrap();
    assert_eq!(first.last_good, Some(stored));
    let mut follower = TestReceiver(follow(source.clone(), first));
    assert!(follower.is_quiet_for(5).await);
    file.write_all(b"  sleepInterval: 2s\n").unwrap();
    drop(file);
    assert_eq!(follower.becomes(2).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_slow_rewrite_in_place_is_never_seen_half_done() {
    let (_folder, source) = source();
    let mut follower = TestReceiver::start(&source).await;
    let mut file = File::create(&source.path).unwrap();
    for part in ["core:\n", "  sleepInterval: 2", "s\n"] {
        assert!(follower.is_quiet_for(5).await);
        file.write_all(part.as_bytes()).unwrap();
    }
    drop(file);
    assert_eq!(follower.becomes(2).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_file_that_vanishes_keeps_its_value_and_is_an_error_only_if_it_stays_away() {
    let (_folder, source) = source();
    let mut follower = TestReceiver::start(&source).await;
    fs::remove_file(&source.path).unwrap();
    assert!(follower.is_quiet_for(1).await);
    fs::write(&source.path, text(2)).unwrap();
    assert_eq!(follower.becomes(2).await, None);
    fs::remove_file(&source.path).unwrap();
    assert!(follower.becomes(2).await.unwrap().contains("is gone"));
}

#[tokio::test(start_paused = true)]
async fn an_emptied_file_keeps_its_value_and_is_an_error_only_if_it_stays_empty() {
    let (_folder, source) = source();
    let mut follower = TestReceiver::start(&source).await;
    for contents in ["", &text(1), "", &text(1), ""] {
        fs::write(&source.path, contents).unwrap();
        assert!(follower.is_quiet_for(1).await);
    }
    assert!(follower.becomes(1).await.unwrap().contains("is empty"));
    fs::write(&source.path, "{}").unwrap();
    assert_eq!(follower.becomes(0).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_config_map_swap_and_an_edit_behind_a_link_are_followed() {
    let (folder, source) = source();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("..1")).unwrap();
    symlink("..1", at("..data")).unwrap();
    symlink("..data/conf", &source.path).unwrap();
    let mut follower = TestReceiver::start(&source).await;

    fs::create_dir(at("..2")).unwrap();
    fs::write(at("..2/conf"), text(2)).unwrap();
    symlink("..2", at("..data_tmp")).unwrap();
    fs::rename(at("..data_tmp"), at("..data")).unwrap();
    fs::remove_dir_all(at("..1")).unwrap();
    assert_eq!(follower.becomes(2).await, None);
    fs::write(at("..2/conf"), text(3)).unwrap();
    assert_eq!(follower.becomes(3).await, None);
}

#[tokio::test(start_paused = true)]
async fn the_task_ends_with_its_last_receiver() {
    let (_folder, source) = source();
    let follower = TestReceiver::start(&source).await;
    let tasks = || Handle::current().metrics().num_alive_tasks();
    assert_eq!(tasks(), 1);
    drop(follower);
    tokio::task::yield_now().await;
    assert_eq!(tasks(), 0);
}
