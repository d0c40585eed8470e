use std::fs;

use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::{Trigger::*, *};

const HOUR: Duration = Duration::from_hours(1);

async fn started(interval: Option<Duration>) -> (TempDir, Notifier) {
    let dir = TempDir::new().unwrap();
    for folder in ["device-plugins", "pods", "pod-resources"] {
        fs::create_dir(dir.path().join(folder)).unwrap();
    }
    let mut notifier = Notifier::new(dir.path(), &dir.path().join("device-plugins"), interval);
    assert_eq!(notifier.next().await, Start);
    (dir, notifier)
}

/// Every event until none comes any more.
async fn drain(notifier: &mut Notifier) -> Vec<Trigger> {
    let mut events = Vec::new();
    while let Ok(event) = timeout(HOUR, notifier.next()).await {
        events.push(event);
    }
    events
}

/// As the kubelet does it.
fn replace(path: &Path) {
    let draft = path.with_file_name(".draft");
    fs::write(&draft, "{}").unwrap();
    fs::rename(draft, path).unwrap();
}

#[tokio::test(start_paused = true)]
async fn it_ticks_unless_the_interval_is_off() {
    let (_dir, mut notifier) = started(Some(HOUR)).await;
    let start = Instant::now();
    assert_eq!(
        [notifier.next().await, notifier.next().await],
        [Interval; 2]
    );
    assert_eq!(start.elapsed(), HOUR * 2);

    let (_dir, mut notifier) = started(None).await;
    assert_eq!(drain(&mut notifier).await, []);
    notifier.retry_in(HOUR / 2);
    assert_eq!(drain(&mut notifier).await, [Retry]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_takes_the_place_of_no_follow_up() {
    let (dir, mut notifier) = started(None).await;
    replace(&dir.path().join("cpu_manager_state"));
    assert_eq!(notifier.next().await, Change);
    notifier.retry_in(Duration::ZERO);
    assert_eq!(drain(&mut notifier).await, [Retry, FollowUp, FollowUp]);
}

#[tokio::test(start_paused = true)]
async fn each_of_the_kubelets_changes_triggers_a_scan_and_follow_ups() {
    let (dir, mut notifier) = started(None).await;
    for name in [
        "cpu_manager_state",
        "memory_manager_state",
        "device-plugins/kubelet_internal_checkpoint",
        POD_RESOURCES_SOCKET,
    ] {
        replace(&dir.path().join(name));
        let events = drain(&mut notifier).await;
        assert_eq!(events, [Change, FollowUp, FollowUp], "{name}");
    }
    for act in [fs::create_dir, fs::remove_dir] {
        act(dir.path().join("pods/uid")).unwrap();
        assert_eq!(drain(&mut notifier).await, [Change, FollowUp, FollowUp]);
    }
}

#[tokio::test(start_paused = true)]
async fn other_files_trigger_no_scan() {
    let (dir, mut notifier) = started(None).await;
    replace(&dir.path().join("allocated_pods_state"));
    replace(&dir.path().join("device-plugins/gpu.sock"));
    assert_eq!(drain(&mut notifier).await, []);
}

#[tokio::test(start_paused = true)]
async fn a_folder_that_is_missing_or_made_anew_is_followed() {
    let parent = TempDir::new().unwrap();
    let dir = parent.path().join("kubelet");
    let mut notifier = Notifier::new(&dir, &dir.join("device-plugins"), None);
    for _ in 0..2 {
        fs::create_dir_all(dir.join("device-plugins")).unwrap();
        assert!(drain(&mut notifier).await.contains(&Change));
        replace(&dir.join("device-plugins/kubelet_internal_checkpoint"));
        assert!(drain(&mut notifier).await.contains(&Change));
        fs::remove_dir_all(&dir).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_a_slow_reader_lets_overflow_is_not_lost() {
    let (dir, mut notifier) = started(None).await;
    let room = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    // Each makes more than four events.
    for _ in 0..room.trim().parse::<usize>().unwrap().min(1 << 17) / 4 {
        replace(&dir.path().join("other"));
    }
    replace(&dir.path().join("cpu_manager_state"));
    assert_eq!(drain(&mut notifier).await, [Change, FollowUp, FollowUp]);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_changes_in_a_second_make_a_handful_of_events() {
    let (dir, mut notifier) = started(None).await;
    let storm = async {
        for _ in 0..1000 {
            replace(&dir.path().join("cpu_manager_state"));
            sleep(Duration::from_millis(1)).await;
        }
    };
    let ((), events) = tokio::join!(storm, drain(&mut notifier));
    assert!(events.len() <= 7, "{events:?}");
    assert!(events.ends_with(&[Change, FollowUp, FollowUp]));
}

#[tokio::test(start_paused = true)]
async fn the_checkpoint_is_followed_outside_the_kubelets_folder() {
    let (kubelet, plugins) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut notifier = Notifier::new(kubelet.path(), plugins.path(), Some(HOUR));
    assert_eq!(notifier.next().await, Start);
    fs::write(plugins.path().join("kubelet_internal_checkpoint"), "{}").unwrap();
    assert_eq!(notifier.next().await, Change);
}
