//! Named configs, and reloading. Time is paused: it moves only when the follower can only wait.

use std::{os::unix::fs::symlink, sync::Arc, time::Duration};

use tokio::{sync::watch, time::timeout};

use super::*;

/// A config that a test can recognize by its driver root.
fn text(mark: &str) -> String {
    format!("flags: {{nvidiaDriverRoot: {mark}}}")
}

/// Puts the configs in `folder` as the kubelet does, each marked with its name and `version`.
fn mount(folder: &Path, version: &str, names: &[&str]) {
    let data = folder.join(format!("..v{version}"));
    fs::create_dir(&data).unwrap();
    for name in names {
        fs::write(data.join(name), text(&format!("{name}{version}"))).unwrap();
    }
    symlink(data.file_name().unwrap(), folder.join("..new")).unwrap();
    fs::rename(folder.join("..new"), folder.join("..data")).unwrap();
    for name in names.iter().filter(|name| !folder.join(name).exists()) {
        symlink(format!("..data/{name}"), folder.join(name)).unwrap();
    }
}

fn folder(names: &[&str], variables: &[(&str, &str)]) -> (TempDir, ConfigFlags) {
    let folder = tempdir().unwrap();
    mount(folder.path(), "", names);
    let source = [("CONFIG_FILE_SRCDIR", folder.path().to_str().unwrap())];
    let flags = ConfigFlags {
        variables: source.iter().chain(variables).copied().collect(),
        ..ConfigFlags::default()
    };
    (folder, flags)
}

#[test]
fn the_label_picks_then_the_default_then_each_fallback() {
    let picked = |names: &[&str], variables: &[(&str, &str)], chosen| {
        let (_folder, flags) = folder(names, variables);
        let live = load(&flags, chosen).unwrap();
        assert_eq!(live.error, None);
        live.value.driver_root().to_owned()
    };
    let (all, default) = (["a", "b", "default"], [("DEFAULT_CONFIG", "b")]);
    assert_eq!(picked(&all, &default, Some("a")), "a");
    assert_eq!(picked(&all, &default, Some("")), "b");
    assert_eq!(picked(&all, &[("CONFIG_FILE", "/link")], None), "default");
    assert_eq!(picked(&["only"], &[], None), "only");
    let fallbacks = [("FALLBACK_STRATEGIES", "single,empty,named")];
    assert_eq!(picked(&all, &fallbacks, None), "/");
}

#[test]
fn under_the_operator_a_node_without_the_label_gets_whole_gpus() {
    for names in [&["quarters"][..], &["quarters", "halves"]] {
        let (_folder, mut flags) = folder(names, &[]);
        flags.gpu_operator = true;
        let live = load(&flags, None).unwrap();
        assert!(live.value.serves() && live.value.driver_root() == "/");
        assert_eq!(
            load(&flags, Some("quarters")).unwrap().value.driver_root(),
            "quarters"
        );
    }
}

#[test]
fn what_a_label_can_fix_does_not_stop_the_start_and_is_never_a_path() {
    let (folder, mut flags) = folder(&["a", "b"], &[]);
    let outside = folder.path().join("a");
    fs::write(folder.path().join("b"), "version: v2").unwrap();
    for (chosen, cause) in [
        (None, r#"--nvidia-default-config to one of: ["a", "b"]"#),
        (Some("b"), "b:1: version: expected"),
        (
            Some("c\n"),
            r#"names the NVIDIA config "c\n", which is not among"#,
        ),
        (Some("..data/a"), "not among"),
        (Some("./a"), "not among"),
        (outside.to_str(), "not among"),
    ] {
        let live = load(&flags, chosen).unwrap();
        assert!(live.value.pending && !live.value.serves(), "{chosen:?}");
        assert!(live.error.as_ref().unwrap().contains(cause), "{live:?}");
    }
    for default in ["b", "c"] {
        flags.nvidia_default_config = Some(default.into());
        assert!(load(&flags, None).is_err(), "{default}");
    }
}

#[test]
fn the_stored_config_stands_in_only_for_another_of_its_folder() {
    let (_folder, flags) = folder(&["a", "b"], &[("FALLBACK_STRATEGIES", "empty")]);
    let (_elsewhere, other_flags) = folder(&["a"], &[]);
    for (before, root) in [(Some("a"), "a"), (None, "/")] {
        let stored = load(&flags, before).unwrap().last_good;
        let live = load_or_last_good(&flags, Some("absent"), stored.as_ref()).unwrap();
        assert!(live.value.serves() && live.error.is_some());
        assert_eq!(live.value.driver_root(), root);
        let live = load_or_last_good(&other_flags, Some("absent"), stored.as_ref()).unwrap();
        assert!(live.value.pending);
    }
}

/// Waits for the config with this mark, and an error that has `cause`, or none.
async fn comes(
    live: &mut watch::Receiver<LiveConfig<NvidiaConfig>>,
    mark: &str,
    cause: Option<&str>,
) {
    let is_there = |live: &LiveConfig<NvidiaConfig>| {
        let has = |error: &String| cause.is_some_and(|cause| error.contains(cause));
        live.value.driver_root() == mark && live.error.as_ref().map_or(cause.is_none(), has)
    };
    let came = timeout(Duration::from_mins(1), live.wait_for(is_there))
        .await
        .is_ok();
    assert!(
        came,
        "wanted {mark} and {cause:?}, have {:?}",
        *live.borrow()
    );
}

async fn stays(live: &mut watch::Receiver<LiveConfig<NvidiaConfig>>) {
    let changed = timeout(Duration::from_mins(1), live.changed())
        .await
        .is_ok();
    assert!(!changed, "{:?}", *live.borrow());
}

#[tokio::test(start_paused = true)]
async fn the_config_follows_the_label_and_the_folder_and_the_last_good_one_stays() {
    let (folder, flags) = folder(&["a", "default"], &[]);
    let (label, chosen) = watch::channel(None);
    let first = load(&flags, None).unwrap();
    let mut live = follow(flags, first, chosen);
    stays(&mut live).await;

    label.send_replace(Some("a".into()));
    comes(&mut live, "a", None).await;
    mount(folder.path(), "2", &["a", "default"]);
    comes(&mut live, "a2", None).await;

    label.send_replace(Some("late".into()));
    comes(&mut live, "a2", Some("\"late\", which is not among")).await;
    mount(folder.path(), "3", &["a", "default", "late"]);
    comes(&mut live, "late3", None).await;

    fs::write(folder.path().join("a"), "version: v2").unwrap();
    label.send_replace(Some("a".into()));
    comes(&mut live, "late3", Some("a:1: version")).await;
    fs::write(folder.path().join("a"), text("late3")).unwrap();
    comes(&mut live, "late3", None).await;

    label.send_replace(None);
    drop(label);
    comes(&mut live, "default3", None).await;
    mount(folder.path(), "4", &["a", "default", "late"]);
    comes(&mut live, "default4", None).await;
}

#[tokio::test(start_paused = true)]
async fn a_pending_config_gives_way_to_the_first_that_is_chosen() {
    let (_folder, flags) = folder(&["a", "b"], &[]);
    let (label, chosen) = watch::channel(None);
    let first = load(&flags, None).unwrap();
    let mut live = follow(flags, first, chosen);
    stays(&mut live).await;
    label.send_replace(Some("b".into()));
    comes(&mut live, "b", None).await;
    assert!(live.borrow().value.serves());
}

#[tokio::test(start_paused = true)]
async fn variables_outlast_a_reload_and_a_bad_edit_changes_nothing() {
    let (folder, flags) = file(&text("first"), &[("MIG_STRATEGY", "mixed")]);
    let first = load(&flags, None).unwrap();
    let mut live = follow(flags, first, watch::channel(None).1);
    fs::write(folder.path().join("config"), text("second")).unwrap();
    comes(&mut live, "second", None).await;
    let second = live.borrow().value.clone();
    assert_eq!(second.flags.mig_strategy, MigStrategy::Mixed);

    fs::write(folder.path().join("config"), "flags: [").unwrap();
    comes(&mut live, "second", Some("config:")).await;
    assert!(Arc::ptr_eq(&live.borrow().value, &second));
}
