//! What `features.d` files say, and that rewriting them moves no label.

use std::{fs::File, io::Write};

use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::Instant;

use super::*;
use crate::{
    api::sets::MAX_WARNINGS,
    worker::{config::check_label, discovery::dropin::REMOVAL_DELAY},
};

const LOCAL: &str = "core: {featureSources: [local], sleepInterval: 0}";

fn read(content: impl AsRef<[u8]>) -> Report {
    let machine = FakeMachine::bare();
    machine.write("features.d/f", content);
    machine.scan(LOCAL)
}

#[test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
fn nfds_test_files_read_as_in_nfd() {
    let cases = cases();
    let host = Host {
        features_dir: cases.join("features.d"),
        extra_custom_dir: None,
        ..FakeMachine::bare().host()
    };
    let report = scan(&host, &config(LOCAL));
    let shared = "featureKey2=featureValue2 featureKey3=featureValue3 \
                  featureKeyRandomComment=featureValue featureKeyUnparsable=featureValue \
                  featureKeyValid=featureValue";
    let labels = format!("{shared} label-only=value label-only-2=value my-feature=value");
    assert_eq!(line(&report.labels), labels);
    assert_eq!(set(&report, "local.label"), labels);
    assert_eq!(
        set(&report, "local.feature"),
        format!("{shared} foo=baz my-feature=value")
    );
    assert_eq!(report.warnings.len(), 2);
    assert!(warns(&report, "big_file is skipped") && warns(&report, "expiry_comment:1:"));
}

#[test]
fn a_bad_line_gets_one_warning_stays_visible_to_rules_and_costs_no_other() {
    let report = read("a=1\nbad key\na=x y\n# +no-label\nraw=x y\nexample.com/b=\n");
    assert_eq!(line(&report.labels), "a=1 example.com/b=");
    assert_eq!(
        set(&report, "local.label"),
        "a=x y bad key=true example.com/b="
    );
    assert!(set(&report, "local.feature").ends_with("raw=x y"));
    assert_eq!(report.warnings.len(), 2);
    assert!(warns(&report, "features.d/f:2: \"bad key") && warns(&report, "features.d/f:3: "));
}

#[test]
fn warnings_are_bounded_and_labels_are_not_cut_to_fit() {
    let machine = FakeMachine::bare();
    for file in 0..20 {
        let lines = (0..100).map(|n| format!("\u{1b} {n}\nk{file}-{n}\n"));
        machine.write(
            &format!("features.d/{file}"),
            lines.collect::<Vec<_>>().concat(),
        );
    }
    let report = machine.scan(LOCAL);
    assert_eq!(report.labels.len(), 2000);
    assert_eq!(report.warnings.len(), MAX_WARNINGS);
    assert!(!warns(&report, "\u{1b}"));
}

#[test]
fn only_rfc_3339_times_expire_lines() {
    for (time, expires) in [
        ("2001-02-03T04:05:06Z", true),
        (" 2001-02-03T04:05:06.789+02:00", true),
        ("9999-12-31T23:59:59Z", false),
        ("2001-02-03 04:05:06Z", false),
        ("2001-02-03T04:05Z", false),
        ("2001-02-30T04:05:06Z", false),
    ] {
        assert_eq!(
            !has(&read(format!("# +expiry-time={time}\na")), "a"),
            expires,
            "{time}"
        );
    }
    let text = "# +expiry-time=2001-02-03T04:05:06Z\n# +no-label\na\n\
                # +expiry-time=9999-12-31T23:59:59Z\nb";
    assert_eq!(line(&read(text).labels), "b=true");
}

#[test]
fn later_files_win_and_hidden_ones_and_folders_do_not_count() {
    let machine = FakeMachine::bare();
    machine.write_all(&[
        ("features.d/a", "k=a\nkept"),
        ("features.d/b", "k=b\n# +no-label\nkept"),
        ("features.d/.c", "k=c"),
        ("features.d/d/e", "k=e"),
    ]);
    let report = machine.scan(LOCAL);
    assert_eq!(line(&report.labels), "k=b kept=true");
    assert_eq!(report.warnings, [""; 0]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_file_reads_the_same_however_it_was_saved(
        pairs in prop::collection::vec(("[a-c]{1,2}", "[0-9]{0,2}"), 0..8),
        bom in "\u{feff}?",
        equals in "[ \t]?=[ \t]?",
        newline in " ?(\r?\n|\r)(# note\n|\n)?",
        last_newline: bool,
    ) {
        let lines: Vec<_> = pairs.iter().map(|(key, value)| format!("{key}{equals}{value}")).collect();
        let end = if last_newline { newline.as_str() } else { "" };
        let report = read(format!("{bom}{}{end}", lines.join(&newline)));
        let clean: Attributes = pairs.into_iter().collect();
        prop_assert_eq!(set(&report, "local.feature"), line(&clean));
        prop_assert_eq!(report.labels, clean);
        prop_assert!(report.warnings.is_empty());
    }

    #[test]
    fn the_last_live_line_for_a_key_decides_by_its_own_directives(
        entries in prop::collection::vec(("[a-c]", any::<[bool; 3]>()), 0..8),
    ) {
        let mut lines = Vec::new();
        let mut last = std::collections::BTreeMap::new();
        for (index, (key, [no_label, no_feature, expired])) in entries.into_iter().enumerate() {
            let year = if expired { 2001 } else { 9001 };
            lines.extend(no_label.then(|| "# +no-label".to_owned()));
            lines.push(format!("# +expiry-time={year}-01-01T00:00:00Z"));
            lines.extend(no_feature.then(|| "# +no-feature".to_owned()));
            lines.push(format!("{key}={index}"));
            last.extend((!expired).then_some((key, (index, [no_label, no_feature]))));
        }
        let [labels, features] = [0, 1].map(|which| {
            let kept = last.iter().filter(|(_, (_, left_out))| !left_out[which]);
            line(&kept.map(|(key, (index, _))| (key.clone(), index.to_string())).collect())
        });
        let report = read(lines.join("\n"));
        prop_assert_eq!(set(&report, "local.feature"), features);
        prop_assert_eq!(&set(&report, "local.label"), &labels);
        prop_assert_eq!(line(&report.labels), labels);
    }

    #[test]
    fn no_bytes_give_an_invalid_label_or_harm_a_good_line(noise: Vec<u8>, text in "[a=/# +\n-]{0,40}") {
        let report = read([&noise, text.as_bytes(), b"\nspent\ngood=1"].concat());
        prop_assert_eq!(label(&report, "good"), Some("1"));
        for (key, value) in &report.labels {
            prop_assert!(check_label(key, value).is_ok());
        }
    }
}

#[tokio::test]
async fn a_file_that_breaks_keeps_what_it_gave_while_the_others_apply() {
    let damages: [fn(&FakeMachine); 5] = [
        |machine| machine.make_unreadable("features.d/a"),
        |machine| machine.link("features.d/a", "nowhere"),
        |machine| machine.write("features.d/a", "x\n".repeat(40_000)),
        |machine| machine.write("features.d/a", b"\xff\xfea\0\n\0"),
        |machine| {
            machine.remove("features.d/a");
            machine.write("features.d/a/x", "");
        },
    ];
    for damage in damages {
        let machine = FakeMachine::bare();
        machine.write("features.d/a", "a=1\n");
        machine.run_once(LOCAL).await;
        damage(&machine);
        machine.write("features.d/b", "b=2\n");
        for _restart in 0..2 {
            let report = machine.run_once(LOCAL).await;
            assert_eq!(line(&report.labels), "a=1 b=2");
            assert_eq!(set(&report, "local.label"), "a=1 b=2");
            assert!(warns(&report, "features.d/a keeps what it last gave"));
        }
    }
}

#[test]
fn an_unreadable_file_that_never_gave_anything_stops_removals_but_not_other_labels() {
    let machine = FakeMachine::bare();
    machine.write("features.d/b", "b=2\n");
    machine.write("features.d/big", "x\n".repeat(40_000));
    assert_eq!(set(&machine.scan(LOCAL), "local.label"), "b=2");
    machine.link("features.d/a", "nowhere");
    let report = machine.scan(LOCAL);
    assert_eq!(set(&report, "local.label"), "unknown");
    assert_eq!(line(&report.labels), "b=2");
}

/// Lets the worker see the folder as it is now, and checks that `a` and `z` stay right meanwhile.
async fn holds_steady(machine: &FakeMachine, worker: &mut TestWorker) {
    let mark = fastrand::u64(..).to_string();
    machine.write("features.d/mark", format!("mark={mark}\n"));
    let right = |report: &Report| label(report, "a") == Some("long") && has(report, "z");
    worker
        .always_until(right, |report| label(report, "mark") == Some(&mark))
        .await;
}

#[tokio::test]
async fn no_way_of_rewriting_a_file_makes_a_label_flap() {
    const TEXT: &str = "a=first\na=long\nz\n";
    let machine = FakeMachine::bare();
    machine.write_all(&[("features.d/e", "a=overridden\n"), ("features.d/f", TEXT)]);
    let mut worker = machine.start(LOCAL);
    holds_steady(&machine, &mut worker).await;

    for piece in ["", "a=first\n", "a=first\na=lo"] {
        machine.write("features.d/f", piece);
        holds_steady(&machine, &mut worker).await;
        machine.write("features.d/f", TEXT);
        holds_steady(&machine, &mut worker).await;
    }
    machine.remove("features.d/f");
    holds_steady(&machine, &mut worker).await;
    machine.write("features.d/f", TEXT);
    holds_steady(&machine, &mut worker).await;

    // A slow writer, whose text differs from the start.
    let mut file = File::create(machine.path("features.d/f")).unwrap();
    file.write_all(b"new\na=lo").unwrap();
    let opened = Instant::now();
    while opened.elapsed() < REMOVAL_DELAY * 3 / 2 {
        holds_steady(&machine, &mut worker).await;
    }
    file.write_all(b"ng\nz\n").unwrap();
    drop(file);
    let right = |report: &Report| label(report, "a") == Some("long") && has(report, "z");
    worker
        .always_until(right, |report| has(report, "new"))
        .await;
}

#[tokio::test]
async fn a_config_map_swap_changes_values_at_once_and_removes_after_a_while() {
    let machine = FakeMachine::bare();
    machine.write("features.d/..1/f", "kept=1\ngone\n");
    machine.link("features.d/..data", "..1");
    machine.link("features.d/f", "..data/f");
    let mut worker = machine.start(LOCAL);
    worker.until(|report| has(report, "gone")).await;

    machine.write("features.d/..2/f", "kept=2\n");
    let swapped = Instant::now();
    machine.link("features.d/..data", "..2");
    machine.remove("features.d/..1");
    let right = |report: &Report| has(report, "kept");
    let report = worker
        .always_until(right, |report| label(report, "kept") == Some("2"))
        .await;
    assert!(has(&report, "gone"));
    worker
        .always_until(right, |report| !has(report, "gone"))
        .await;
    assert!(swapped.elapsed() >= REMOVAL_DELAY);
}

#[tokio::test]
async fn the_first_report_waits_to_see_whether_a_removal_lasts() {
    let machine = FakeMachine::bare();
    machine.write_all(&[("features.d/a", "a\n"), ("features.d/b", "b\n")]);
    machine.run_once(LOCAL).await;
    machine.write("features.d/a", "");
    machine.remove("features.d/b");
    let mut worker = machine.start(LOCAL);
    assert!(
        timeout(REMOVAL_DELAY / 5, worker.reports.changed())
            .await
            .is_err()
    );
    machine.write("features.d/a", "a\n");
    assert_eq!(line(&worker.until(|_| true).await.labels), "a=true");
}

#[tokio::test]
async fn a_folder_that_comes_late_is_followed_and_a_line_goes_when_it_expires() {
    let machine = FakeMachine::bare();
    let mut worker = machine.start(LOCAL);
    worker.until(|_| true).await;
    let soon = jiff::Timestamp::now() + Duration::from_secs(2);
    machine.write("features.d/f", format!("# +expiry-time={soon}\na\n"));
    worker.until(|report| has(report, "a")).await;
    worker.until(|report| !has(report, "a")).await;
    assert!(jiff::Timestamp::now() >= soon);
}

#[tokio::test]
async fn a_draft_that_was_renamed_does_not_hide_the_next_change() {
    let machine = FakeMachine::bare();
    machine.write("features.d/f.tmp", "a=1\n");
    let mut worker = machine.start(LOCAL);
    worker.until(|_| true).await;
    fs::rename(
        machine.path("features.d/f.tmp"),
        machine.path("features.d/f"),
    )
    .unwrap();
    machine.write("features.d/mark", "mark\n");
    worker.until(|report| has(report, "mark")).await;
    machine.write("features.d/f", "a=2\nb\n");
    let report = worker.until(|report| has(report, "b")).await;
    assert_eq!(label(&report, "a"), Some("2"));
}
