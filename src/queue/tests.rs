use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    num::NonZeroUsize,
    sync::Arc,
};

use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::sleep;

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);
const HOUR: Duration = Duration::from_hours(1);

fn error(retry_after: Option<Duration>) -> UpdateResult {
    UpdateResult::Error {
        cause: "refused".into(),
        retry_after,
    }
}

fn size(size: usize) -> NonZeroUsize {
    NonZeroUsize::new(size).unwrap()
}

fn drain(queue: &Queue<u8>) -> Vec<u8> {
    std::iter::from_fn(|| {
        let taken = queue.take()?;
        let key = taken.key;
        queue.finish(taken, &UpdateResult::Done);
        Some(key)
    })
    .collect()
}

#[tokio::test(start_paused = true)]
async fn keys_leave_in_arrival_order_and_repeats_merge() {
    let queue = Queue::default();
    for key in [3, 1, 3, 2, 1] {
        queue.add(key, Priority::High);
    }
    assert_eq!(drain(&queue), [3, 1, 2]);
    assert!(queue.entries.is_empty());
}

#[tokio::test(start_paused = true)]
async fn high_priority_goes_first_but_never_starves_low_priority() {
    let queue = Queue::default();
    (10..14).for_each(|key| queue.add(key, Priority::Low));
    (0..6)
        .chain([13])
        .for_each(|key| queue.add(key, Priority::High));
    queue.add(0, Priority::Low);
    assert_eq!(drain(&queue), [0, 1, 2, 10, 3, 4, 5, 11, 13, 12]);
}

#[tokio::test(start_paused = true)]
async fn a_key_added_while_in_flight_runs_again_but_not_concurrently() {
    let queue = Queue::default();
    queue.add(1, Priority::High);
    let taken = queue.take().unwrap();
    queue.add(1, Priority::High);
    assert!(queue.take().is_none());
    queue.finish(taken, &UpdateResult::Done);
    assert_eq!(drain(&queue), [1]);
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_key_keeps_its_position() {
    let queue = Queue::default();
    (1..=3).for_each(|key| queue.add(key, Priority::High));
    let (first, second) = (queue.take().unwrap(), queue.take().unwrap());
    queue.finish(first, &UpdateResult::Interrupted);
    queue.finish(second, &UpdateResult::Interrupted);
    assert_eq!(drain(&queue), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_deferred_key_keeps_its_position_and_its_failure() {
    let queue = Queue::default();
    queue.add(1, Priority::High);
    for _ in 0..=RETRIES {
        sleep(HOUR).await;
        queue.finish(queue.take().unwrap(), &error(None));
    }
    queue.requeue_failed();
    (2..=3).for_each(|key| queue.add(key, Priority::Low));
    while let Some(taken) = queue.take() {
        queue.finish(taken, &UpdateResult::Deferred);
    }
    assert_eq!((queue.counts().queued, queue.counts().failed), (3, 1));
    queue.add(3, Priority::Low);
    assert_eq!(drain(&queue), [3]);
    queue.retry_deferred();
    assert_eq!(drain(&queue), [1, 2]);
    assert_eq!(queue.counts(), QueueCounts::default());
}

#[tokio::test(start_paused = true)]
async fn a_stale_key_waits_to_be_woken_and_spends_no_retry() {
    let queue = Queue::default();
    queue.add(1, Priority::High);
    for round in 0..20 {
        let taken = queue.take().unwrap();
        // The newer input may come before or after the refusal.
        if round % 2 == 0 {
            queue.wake(&1);
            assert_eq!(queue.finish(taken, &UpdateResult::Stale), None);
        } else {
            assert_eq!(queue.finish(taken, &UpdateResult::Stale), None);
            assert!(queue.take().is_none());
            queue.wake(&1);
        }
    }
    assert_eq!(drain(&queue), [1]);
    queue.wake(&1);
    assert!(queue.take().is_none());
}

/// What one scripted update does, after taking this many milliseconds.
#[derive(Clone, Debug)]
enum ScriptedUpdate {
    End(u64, UpdateResult),
    Write(u64),
    Panic(u64),
}

/// A handler that follows a script, and the model that it checks the pool against.
#[derive(Default)]
struct Scripted(Mutex<PoolModel>);

#[derive(Default)]
struct PoolModel {
    script: VecDeque<ScriptedUpdate>,
    /// Keys that need an update: they were added since their last one began, or it did not succeed.
    dirty: BTreeSet<u8>,
    failed: BTreeSet<u8>,
    errors: BTreeMap<u8, u32>,
    in_flight: BTreeSet<u8>,
    size: usize,
    stopped: bool,
    starts: Vec<(u8, Instant)>,
    writes: Vec<Instant>,
    /// Broken guarantees. They are collected because the pool would catch an assertion's panic.
    violations: Vec<String>,
}

impl PoolModel {
    fn check(&mut self, holds: bool, guarantee: &str, key: u8) {
        if !holds {
            self.violations.push(format!("key {key}: {guarantee}"));
        }
    }
}

impl Handler<u8> for Scripted {
    async fn update(&self, &key: &u8, throttle: &WriteThrottle) -> UpdateResult {
        let step = {
            let model = &mut *self.0.lock();
            let (alone, dirty) = (model.in_flight.insert(key), model.dirty.remove(&key));
            model.check(alone, "one update per key at a time", key);
            model.check(dirty, "no run without a reason", key);
            model.check(!model.stopped, "nothing starts after a stop", key);
            model.check(
                model.in_flight.len() <= model.size,
                "no more updaters than allowed",
                key,
            );
            model.starts.push((key, Instant::now()));
            model
                .script
                .pop_front()
                .unwrap_or(ScriptedUpdate::End(0, UpdateResult::Done))
        };
        let (ScriptedUpdate::End(time, _)
        | ScriptedUpdate::Write(time)
        | ScriptedUpdate::Panic(time)) = step;
        sleep(Duration::from_millis(time)).await;
        match step {
            ScriptedUpdate::End(_, result) => result,
            ScriptedUpdate::Panic(_) => std::panic::resume_unwind(Box::new(())),
            ScriptedUpdate::Write(_) => {
                if throttle.before_write().await.is_err() {
                    return UpdateResult::Interrupted;
                }
                self.0.lock().writes.push(Instant::now());
                UpdateResult::Done
            }
        }
    }

    fn finished(&self, &key: &u8, run: &FinishedUpdate) {
        let model = &mut *self.0.lock();
        model.in_flight.remove(&key);
        let errors = model.errors.remove(&key).unwrap_or(0);
        match run.result {
            UpdateResult::Done => drop(model.failed.remove(&key)),
            UpdateResult::Error { .. } if errors == RETRIES => {
                let again = !model.failed.insert(key);
                model.check(
                    run.retry == Some(RetryDecision::Failed { again }),
                    "six tries at most",
                    key,
                );
            }
            UpdateResult::Error { .. }
            | UpdateResult::Stale
            | UpdateResult::Interrupted
            | UpdateResult::Deferred => {
                let error = matches!(run.result, UpdateResult::Error { .. });
                let retried = matches!(run.retry, Some(RetryDecision::Retry { .. }));
                model.check(
                    retried == error,
                    "an error, and only that, spends a retry",
                    key,
                );
                model.errors.insert(key, errors + u32::from(error));
                model.dirty.insert(key);
            }
        }
    }
}

/// A running pool with a scripted handler.
struct PoolFixture {
    queue: Arc<Queue<u8>>,
    handler: Arc<Scripted>,
    pool: Pool,
}

impl PoolFixture {
    fn new(updaters: usize, rate: u32, script: impl IntoIterator<Item = ScriptedUpdate>) -> Self {
        let model = PoolModel {
            script: script.into_iter().collect(),
            size: updaters,
            ..PoolModel::default()
        };
        let (queue, handler) = (
            Arc::<Queue<u8>>::default(),
            Arc::new(Scripted(Mutex::new(model))),
        );
        let pool = Pool::new(
            queue.clone(),
            handler.clone(),
            size(updaters),
            RateLimiter::per_second(rate),
        );
        pool.start();
        Self {
            queue,
            handler,
            pool,
        }
    }

    fn add(&self, key: u8, priority: Priority) {
        self.model().dirty.insert(key);
        self.queue.add(key, priority);
    }

    fn model(&self) -> parking_lot::MutexGuard<'_, PoolModel> {
        self.handler.0.lock()
    }

    /// Time is paused, so this returns as soon as every timer has fired.
    async fn settle(&self) {
        sleep(HOUR).await;
        assert_eq!(self.model().violations, [""; 0]);
    }

    fn span_of_starts(&self) -> f64 {
        let starts = &self.model().starts;
        (starts[starts.len() - 1].1 - starts[0].1).as_secs_f64()
    }
}

#[tokio::test(start_paused = true)]
async fn six_tries_in_about_six_seconds_then_failed_until_a_success() {
    let fixture = PoolFixture::new(1, 0, vec![ScriptedUpdate::End(0, error(None)); 6]);
    fixture.add(1, Priority::High);
    fixture.settle().await;
    assert_eq!(fixture.model().starts.len(), 6);
    assert!(
        (4.9..7.5).contains(&fixture.span_of_starts()),
        "{}",
        fixture.span_of_starts()
    );
    let failed = KeyStatus {
        failed: true,
        error: Some("refused".into()),
        ..KeyStatus::default()
    };
    assert_eq!(fixture.queue.key_status(&1), failed);

    fixture.model().dirty.insert(1);
    assert_eq!(fixture.queue.requeue_failed(), 1);
    assert_eq!(
        fixture.queue.counts(),
        QueueCounts {
            queued: 1,
            in_flight: 0,
            failed: 1
        }
    );
    fixture.settle().await;
    assert_eq!(fixture.queue.counts(), QueueCounts::default());
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_honoured_even_when_the_key_is_added_at_high_priority() {
    let fixture = PoolFixture::new(
        1,
        0,
        [ScriptedUpdate::End(0, error(Some(Duration::from_secs(20))))],
    );
    fixture.add(1, Priority::Low);
    sleep(Duration::from_secs(1)).await;
    fixture.add(1, Priority::High);
    fixture.settle().await;
    assert!(
        (20.0..21.0).contains(&fixture.span_of_starts()),
        "{}",
        fixture.span_of_starts()
    );
}

#[tokio::test(start_paused = true)]
async fn a_panic_costs_only_that_update() {
    let fixture = PoolFixture::new(1, 0, [ScriptedUpdate::Panic(0)]);
    (1..=2).for_each(|key| fixture.add(key, Priority::High));
    fixture.settle().await;
    assert_eq!(
        fixture
            .model()
            .starts
            .iter()
            .map(|start| start.0)
            .collect::<Vec<_>>(),
        [1, 2, 1]
    );
    assert_eq!(fixture.queue.counts(), QueueCounts::default());
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_spent_on_writes_alone() {
    let idle = vec![ScriptedUpdate::End(0, UpdateResult::Done); 100];
    let fixture = PoolFixture::new(
        4,
        10,
        idle.into_iter().chain(vec![ScriptedUpdate::Write(0); 30]),
    );
    let start = Instant::now();
    (0..130).for_each(|key| fixture.add(key, Priority::High));
    fixture.settle().await;
    let seconds: Vec<_> = fixture
        .model()
        .writes
        .iter()
        .map(|at| (*at - start).as_secs_f64())
        .collect();
    assert!(
        seconds[9] < 0.05 && seconds[10] >= 0.1,
        "a second's worth goes at once: {seconds:?}"
    );
    assert!((2.0..2.1).contains(&seconds[29]), "{seconds:?}");
}

#[tokio::test(start_paused = true)]
async fn a_high_priority_write_waits_at_the_rate_limit_behind_one_of_a_rollout() {
    for (priority, writes_ahead) in [(Priority::High, 1), (Priority::Low, 8)] {
        let fixture = PoolFixture::new(10, 1, vec![ScriptedUpdate::Write(0); 10]);
        (0..9).for_each(|key| fixture.add(key, Priority::Low));
        sleep(100 * MILLISECOND).await;
        let written = fixture.model().writes.len();
        fixture.add(9, priority);
        while fixture.queue.key_status(&9) != KeyStatus::default() {
            sleep(100 * MILLISECOND).await;
        }
        assert_eq!(fixture.model().writes.len() - written - 1, writes_ahead);
    }
}

#[tokio::test(start_paused = true)]
async fn stop_does_not_wait_for_the_rate_limit() {
    let fixture = PoolFixture::new(10, 1, vec![ScriptedUpdate::Write(0); 20]);
    (0..10).for_each(|key| fixture.add(key, Priority::High));
    sleep(10 * MILLISECOND).await;
    let start = Instant::now();
    fixture.pool.stop().await;
    assert_eq!(start.elapsed(), Duration::ZERO);
    fixture.settle().await;
    assert_eq!(
        (fixture.model().writes.len(), fixture.queue.counts().queued),
        (1, 9)
    );
}

#[derive(Clone, Debug)]
enum PoolCommand {
    Add(u8, Priority),
    Wake(u8),
    RequeueFailed,
    Stop,
    Start,
    Resize(usize),
    Wait(u64),
}

fn commands() -> impl Strategy<Value = Vec<PoolCommand>> {
    let priority = prop_oneof![Just(Priority::High), Just(Priority::Low)];
    let command = prop_oneof![
        10 => (0..6_u8, priority).prop_map(|(key, priority)| PoolCommand::Add(key, priority)),
        2 => (0..6_u8).prop_map(PoolCommand::Wake),
        1 => Just(PoolCommand::RequeueFailed),
        1 => Just(PoolCommand::Stop),
        2 => Just(PoolCommand::Start),
        2 => (1..5_usize).prop_map(PoolCommand::Resize),
        5 => (0..40_u64).prop_map(PoolCommand::Wait),
        2 => (0..8000_u64).prop_map(PoolCommand::Wait),
    ];
    prop::collection::vec(command, 0..120)
}

fn script() -> impl Strategy<Value = Vec<ScriptedUpdate>> {
    let time = || 0..30_u64;
    let step = prop_oneof![
        2 => time().prop_map(ScriptedUpdate::Write),
        1 => time().prop_map(|time| ScriptedUpdate::End(time, UpdateResult::Stale)),
        8 => time().prop_map(|time| ScriptedUpdate::End(time, error(None))),
        1 => time().prop_map(ScriptedUpdate::Panic),
    ];
    prop::collection::vec(step, 0..120)
}

async fn run_commands(commands: Vec<PoolCommand>, script: Vec<ScriptedUpdate>) {
    fastrand::seed(7);
    let fixture = PoolFixture::new(2, 2, script);
    for command in commands {
        match command {
            PoolCommand::Add(key, priority) => fixture.add(key, priority),
            PoolCommand::Wake(key) => fixture.queue.wake(&key),
            PoolCommand::RequeueFailed => {
                let model = &mut *fixture.model();
                let idle = &(&model.failed - &model.in_flight) - &model.dirty;
                assert_eq!(fixture.queue.requeue_failed(), idle.len());
                model.dirty.extend(idle);
            }
            PoolCommand::Stop => {
                fixture.pool.stop().await;
                let mut model = fixture.model();
                model.stopped = true;
                assert_eq!(model.in_flight, BTreeSet::new());
                assert_eq!(
                    fixture.queue.counts().queued,
                    model.dirty.len(),
                    "a stop keeps every key"
                );
            }
            PoolCommand::Start => {
                fixture.model().stopped = false;
                fixture.pool.start();
            }
            PoolCommand::Resize(updaters) => {
                fixture.model().size = updaters;
                fixture.pool.resize(size(updaters));
            }
            PoolCommand::Wait(time) => {
                sleep(Duration::from_millis(time)).await;
                // Lets updates that were handed out just now begin, so that the model has seen them.
                while fixture.queue.counts().in_flight != fixture.model().in_flight.len() {
                    tokio::task::yield_now().await;
                }
            }
        }
    }
    fixture.model().stopped = false;
    fixture.pool.start();
    fixture.settle().await;
    let model = fixture.model();
    assert_eq!(model.dirty, BTreeSet::new(), "no key is lost");
    assert_eq!(
        fixture.queue.counts(),
        QueueCounts {
            failed: model.failed.len(),
            ..QueueCounts::default()
        }
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_key_is_lost_and_none_is_updated_concurrently(commands in commands(), script in script()) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(run_commands(commands, script));
    }
}
