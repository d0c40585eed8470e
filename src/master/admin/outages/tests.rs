use serde_json::{Value, json};
use tokio::time::advance;

use super::*;
use crate::master::{
    cache::{StreamId, WatchUpdate},
    config::Overrides,
    controllers::fixture::TestLeader,
};

const MINUTE: Duration = Duration::from_mins(1);

/// A leader with one Node, `n`.
struct Fixture {
    leader: TestLeader,
    outages: Outages,
}

impl Fixture {
    async fn new() -> Self {
        let leader = TestLeader::new(Overrides::default()).await;
        leader.edit_node("n", &json!({"metadata": {"labels": {"pool": "gpu"}}}));
        Self {
            outages: Outages::new(leader.store.clone(), "worker".into()),
            leader,
        }
    }

    /// Sets the only DaemonSet: that of the workers, with `changes` to its pod.
    fn set_daemon_set(&self, changes: &Value) {
        let token = json!({"serviceAccountToken": {"audience": "nodemark", "path": "token"}});
        let volume = json!({"name": "token", "projected": {"sources": [token]}});
        let mut pod =
            json!({"containers": [], "serviceAccountName": "worker", "volumes": [volume]});
        json_patch::merge(&mut pod, changes);
        let object = json!({
            "metadata": {"name": "worker", "namespace": "default"},
            "spec": {"selector": {}, "template": {"spec": pod}},
        });
        let row = DaemonSetRow::new(serde_json::from_value(object).unwrap());
        (self.leader.store.cache.daemon_sets).apply(WatchUpdate::Put(row.key.clone(), row));
    }

    fn set_taints(&self, taints: &Value) {
        (self.leader).edit_node("n", &json!({"spec": {"taints": taints}}));
    }

    fn connect(&self) -> StreamId {
        self.leader.store.reports.open("n", Arc::default()).0
    }

    fn disconnect(&self, stream: StreamId) {
        self.leader.store.reports.close("n", stream, true);
    }

    /// The node's outage, and its age in minutes.
    fn check(&self) -> Option<(Outage, u64)> {
        let found = self.outages.check().remove("n")?;
        Some((found.outage, found.since.elapsed().as_secs() / 60))
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_is_expected_where_the_daemon_set_controller_would_start_one() {
    let fixture = Fixture::new().await;
    let tolerating = |toleration| json!({"tolerations": [toleration]});
    let name_is_not_n = json!({"key": "metadata.name", "operator": "NotIn", "values": ["n"]});
    let required = json!({"nodeSelectorTerms": [{"matchFields": [name_is_not_n]}]});
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": required});
    let no_network = "node.kubernetes.io/network-unavailable:NoSchedule";
    #[rustfmt::skip]
    let cases = [
        (json!({}), "a:PreferNoSchedule", true),
        (json!({"nodeSelector": {"pool": "gpu"}}), "node.kubernetes.io/unschedulable:NoSchedule", true),
        (json!({"nodeSelector": {"pool": "cpu"}}), "a:PreferNoSchedule", false),
        (json!({"affinity": {"nodeAffinity": affinity}}), "a:PreferNoSchedule", false),
        (json!({"serviceAccountName": "other"}), "a:PreferNoSchedule", false),
        (json!({"volumes": []}), "a:PreferNoSchedule", false),
        (json!({}), "a:NoSchedule", false),
        (json!({}), no_network, false),
        (json!({"hostNetwork": true}), no_network, true),
        (tolerating(json!({"operator": "Exists"})), "a:NoExecute", true),
        (tolerating(json!({"key": "b", "operator": "Exists"})), "a:NoExecute", false),
        (tolerating(json!({"key": "a", "value": "1"})), "a:NoExecute", true),
        (tolerating(json!({"key": "a", "value": "2"})), "a:NoExecute", false),
        (tolerating(json!({"operator": "Exists", "effect": "NoSchedule"})), "a:NoExecute", false),
    ];
    for (pod, taint, is_expected) in cases {
        let (key, effect) = taint.split_once(':').unwrap();
        fixture.set_daemon_set(&pod);
        fixture.set_taints(&json!([{"key": key, "value": "1", "effect": effect}]));
        let expected = is_expected.then_some(Outage::Missing);
        assert_eq!(fixture.outages.of("n"), expected, "{pod} {taint}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_dated_from_when_a_worker_could_first_have_been_there() {
    let fixture = Fixture::new().await;
    fixture.set_daemon_set(&json!({"nodeSelector": {"pool": "canary"}}));
    assert_eq!(fixture.check(), None);
    advance(60 * MINUTE).await;
    fixture.set_daemon_set(&json!({"tolerations": [{"operator": "Exists"}]}));
    let _ = tokio::time::timeout(3 * MINUTE, fixture.outages.keep_checking()).await;
    assert_eq!(fixture.check(), Some((Outage::Missing, 3)));

    // The worker comes and goes between two checks.
    fixture.disconnect(fixture.connect());
    advance(2 * MINUTE).await;
    assert_eq!(fixture.check(), Some((Outage::Down, 2)));

    fixture.set_taints(&json!([{"key": UNREACHABLE_TAINT, "effect": "NoSchedule"}]));
    assert_eq!(fixture.check(), Some((Outage::Unreachable, 0)));
    advance(60 * MINUTE).await;
    fixture.set_taints(&json!([]));
    assert_eq!(fixture.check(), Some((Outage::Down, 0)));
    fixture.connect();
    assert_eq!(fixture.check(), None);
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_keeps_its_age_across_restarts_and_ends_either_way() {
    for recovers in [true, false] {
        let fixture = Fixture::new().await;
        for _ in 0..2 {
            fixture.disconnect(fixture.connect());
            assert_eq!(fixture.check(), Some((Outage::Down, 0)));
        }
        for minutes in [5, 10, 15] {
            fixture.disconnect(fixture.connect());
            advance(5 * MINUTE).await;
            assert_eq!(fixture.check(), Some((Outage::Flapping, minutes)));
        }
        if recovers {
            fixture.connect();
            assert_eq!(fixture.check(), Some((Outage::Flapping, 15)));
        }
        advance(5 * MINUTE).await;
        assert_eq!(fixture.check(), (!recovers).then_some((Outage::Down, 10)));
    }
}

#[tokio::test(start_paused = true)]
async fn rollouts_are_no_crash_loop() {
    let fixture = Fixture::new().await;
    let mut stream = fixture.connect();
    for _ in 0..5 {
        advance(10 * MINUTE).await;
        fixture.disconnect(stream);
        assert_eq!(fixture.check(), Some((Outage::Down, 0)));
        stream = fixture.connect();
        assert_eq!(fixture.check(), None);
    }
    // With `maxSurge`, the next worker connects before the last has gone.
    for _ in 0..5 {
        fixture.disconnect(std::mem::replace(&mut stream, fixture.connect()));
        assert_eq!(fixture.check(), None);
    }
}
