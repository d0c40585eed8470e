//! The kernel queues an event before the call that causes it returns, so with time paused these
//! tests need no real waiting, and "nothing is reported" is exact.

use std::{
    fs::{self, File},
    io::Write as _,
    os::unix::{fs::symlink, net::UnixListener},
    sync::atomic::{AtomicBool, Ordering},
};

use tempfile::{TempDir, tempdir};
use tokio::time::timeout;

use super::{
    pending::{MAX_DELAY, QUIET, WRITE_TIMEOUT},
    *,
};

async fn next(watch: &mut FileWatch) -> Option<FileChanges> {
    timeout(Duration::from_mins(1), watch.changed()).await.ok()
}

fn only(path: &Path) -> FileChanges {
    FileChanges::Paths([path.to_owned()].into())
}

/// A watched folder, and the path of a file to be in it.
fn watched() -> (TempDir, PathBuf, FileWatch) {
    let folder = tempdir().unwrap();
    let watch = FileWatch::new([folder.path().to_owned()]);
    let file = folder.path().join("file");
    (folder, file, watch)
}

#[tokio::test]
async fn a_write_wakes_a_waiting_task() {
    let (_folder, file, mut watch) = watched();
    let waiting = tokio::spawn(async move { next(&mut watch).await });
    tokio::task::yield_now().await;
    fs::write(&file, "a").unwrap();
    assert_eq!(waiting.await.unwrap(), Some(only(&file)));
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_reported_once_and_reading_is_not_a_change() {
    let (folder, file, mut watch) = watched();
    for round in 0..20 {
        fs::write(&file, round.to_string()).unwrap();
    }
    assert_eq!(next(&mut watch).await, Some(only(&file)));
    fs::read(&file).unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(next(&mut watch).await, None);
}

#[tokio::test(start_paused = true)]
async fn cancelling_loses_nothing_and_a_constant_writer_starves_nobody() {
    let (_folder, file, mut watch) = watched();
    let start = Instant::now();
    let changes = loop {
        fs::write(&file, "a").unwrap();
        if let Ok(changes) = timeout(QUIET / 3, watch.changed()).await {
            break changes;
        }
        assert!(start.elapsed() <= MAX_DELAY);
    };
    assert_eq!(changes, only(&file));

    fs::remove_file(&file).unwrap();
    assert!(timeout(QUIET / 3, watch.changed()).await.is_err());
    assert_eq!(next(&mut watch).await, Some(only(&file)));
}

#[tokio::test(start_paused = true)]
async fn a_folder_is_followed_by_name_and_its_neighbours_are_ignored() {
    let top = tempdir().unwrap();
    let (parent, folder) = (top.path().join("a"), top.path().join("a/b"));
    let mut watch = FileWatch::new([folder.clone()]);
    let rename = |from: &Path| fs::rename(from, top.path().join(fastrand::u64(..).to_string()));
    let removals: [&dyn Fn() -> io::Result<()>; 3] = [
        &|| fs::remove_dir_all(&parent),
        &|| rename(&folder),
        &|| rename(&parent),
    ];
    for remove in removals {
        fs::write(top.path().join("unrelated"), "a").unwrap();
        assert_eq!(next(&mut watch).await, None);
        fs::create_dir_all(&folder).unwrap();
        assert_eq!(next(&mut watch).await, Some(FileChanges::Anything));
        fs::write(folder.join("file"), "a").unwrap();
        assert_eq!(next(&mut watch).await, Some(only(&folder.join("file"))));
        remove().unwrap();
        assert_eq!(next(&mut watch).await, Some(FileChanges::Anything));
    }
}

#[tokio::test(start_paused = true)]
async fn a_config_map_swap_changes_the_files_behind_it() {
    let (folder, file, mut watch) = watched();
    symlink("..data/file", &file).unwrap();
    let mut single = FileWatch::new([file.clone()]);
    for version in ["..1", "..2", "..3"] {
        let at = |name: &str| folder.path().join(name);
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("file"), version).unwrap();
        next(&mut watch).await.unwrap();
        assert_eq!(next(&mut single).await, None);

        symlink(version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
        for watch in [&mut watch, &mut single] {
            assert!(next(watch).await.unwrap().touches(&file));
            assert!(!watch.is_unsettled(&file));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn writes_through_another_name_are_seen() {
    let (folder, link, mut watch) = watched();
    let elsewhere = tempdir().unwrap();
    let (target, hard_link) = (elsewhere.path().join("a"), elsewhere.path().join("b"));
    symlink("loop", folder.path().join("loop")).unwrap();
    symlink(&target, &link).unwrap();
    next(&mut watch).await.unwrap();

    let writer = File::create(&target).unwrap();
    assert!(watch.is_being_written(&link));
    drop(writer);
    fs::hard_link(&target, &hard_link).unwrap();
    assert_eq!(next(&mut watch).await, Some(only(&link)));
    fs::write(&hard_link, "a").unwrap();
    assert_eq!(next(&mut watch).await, Some(only(&link)));
}

#[tokio::test(start_paused = true)]
async fn a_file_is_being_written_until_it_is_closed() {
    let (_folder, file, mut watch) = watched();
    for _ in ["created", "truncated"] {
        let mut writer = File::create(&file).unwrap();
        assert!(watch.is_being_written(&file));
        writer.write_all(b"half").unwrap();
        next(&mut watch).await.unwrap();
        assert!(watch.is_being_written(&file));
        drop(writer);
        assert_eq!(next(&mut watch).await, Some(only(&file)));
        assert!(!watch.is_unsettled(&file));
    }
    fs::write(&file, "came and went").unwrap();
    assert!(watch.is_unsettled(&file));
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_never_closes_is_waited_for_only_so_long() {
    let (_folder, file, mut watch) = watched();
    let _writer = File::create(&file).unwrap();
    let start = Instant::now();
    next(&mut watch).await.unwrap();
    assert_eq!(next(&mut watch).await, Some(only(&file)));
    assert!(start.elapsed() >= WRITE_TIMEOUT);
    assert!(!watch.is_being_written(&file));
}

#[tokio::test(start_paused = true)]
async fn what_arrives_whole_is_never_being_written() {
    let (folder, _, mut watch) = watched();
    let at = |name: &str| folder.path().join(name);
    let _socket = UnixListener::bind(at("socket")).unwrap();
    fs::write(at("new"), "a").unwrap();
    fs::rename(at("new"), at("renamed")).unwrap();
    fs::hard_link(at("renamed"), at("hard")).unwrap();
    symlink("renamed", at("soft")).unwrap();
    fs::create_dir(at("folder")).unwrap();
    let changes = next(&mut watch).await.unwrap();
    for name in ["socket", "renamed", "hard", "soft", "folder"] {
        assert!(changes.touches(&at(name)), "{name}");
        assert!(!watch.is_being_written(&at(name)), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overflow_says_that_anything_may_have_changed() {
    let capacity = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let capacity: usize = capacity.trim().parse().unwrap();
    let (folder, file, mut watch) = watched();
    // The kernel merges repeats, so the writes alternate between two files.
    let writers = ["a", "b"].map(|name| File::create(folder.path().join(name)).unwrap());
    for mut writer in writers.iter().cycle().take(capacity) {
        writer.write_all(b"a").unwrap();
    }
    fs::write(&file, "lost").unwrap();
    assert_eq!(next(&mut watch).await, Some(FileChanges::Anything));
}

#[tokio::test(start_paused = true)]
async fn without_inotify_it_polls_until_inotify_is_back() {
    static BACK: AtomicBool = AtomicBool::new(false);
    let folder = tempdir().unwrap();
    let mut watch = FileWatch::with_opener([folder.path().to_owned()], || {
        if BACK.load(Ordering::Relaxed) {
            Inotify::init()
        } else {
            Err(rustix::io::Errno::MFILE.into())
        }
    });
    for back in [false, false, true] {
        BACK.store(back, Ordering::Relaxed);
        assert_eq!(next(&mut watch).await, Some(FileChanges::Anything));
    }
    assert_eq!(next(&mut watch).await, None);
    let file = folder.path().join("file");
    fs::write(&file, "a").unwrap();
    assert_eq!(next(&mut watch).await, Some(only(&file)));
}

impl FileChanges {
    fn touches(&self, path: &Path) -> bool {
        match self {
            Self::Paths(paths) => paths.iter().any(|changed| changed.starts_with(path)),
            Self::Anything => true,
        }
    }
}
