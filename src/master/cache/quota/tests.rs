use super::*;

const MIB: usize = 1 << 20;

/// The memory that an object takes, or why it was refused.
type TestRow = Result<(usize, Vec<Arc<FeatureSet>>), String>;

impl MeasuredRow for TestRow {
    const MEMORY_LIMIT: usize = 20 * MIB;

    fn memory_use(&self) -> MemoryUse {
        let (own_bytes, shared_sets) = self.clone().unwrap();
        MemoryUse {
            own_bytes,
            shared_sets,
        }
    }

    fn into_unreadable(self, error: String) -> Self {
        Err(error)
    }
}

fn new_quota() -> impl Quota<TestRow> {
    MemoryQuota::new(TestRow::MEMORY_LIMIT)
}

/// Offers an object of `mebibytes`, and returns why it was refused, if it was.
fn refusal(quota: &mut impl Quota<TestRow>, key: &str, mebibytes: usize) -> Option<String> {
    let row = Ok((mebibytes * MIB, Vec::new()));
    quota.admit(&key.into(), row).err()
}

#[test]
fn a_namespace_gets_half_and_all_get_no_more_than_the_limit() {
    let quota = &mut new_quota();
    assert_eq!(refusal(quota, "a/first", 10), None);
    let why = refusal(quota, "a/second", 1).unwrap();
    assert!(why.contains("in its namespace would take more than 10 MiB"));
    assert_eq!(refusal(quota, "b/first", 9), None);
    let why = refusal(quota, "c/first", 2).unwrap();
    assert!(why.contains("of its kind would take more than 20 MiB"));
    assert_eq!(refusal(quota, "c/second", 1), None);
}

#[test]
fn an_admitted_object_keeps_its_room_through_a_list_unless_it_grows() {
    let quota = &mut new_quota();
    assert_eq!(refusal(quota, "a/older", 10), None);
    for _ in 0..2 {
        assert!(refusal(quota, "a/newer", 1).is_some());
        assert_eq!(refusal(quota, "a/older", 10), None);
        assert!(!quota.has_room_for_refused());
    }
    assert!(refusal(quota, "a/older", 11).is_some());
    assert!(quota.has_room_for_refused());
}

#[test]
fn a_refused_object_is_due_again_only_once_it_would_fit() {
    let quota = &mut new_quota();
    for (key, size) in [("a/small", 1), ("a/large", 9), ("b/other", 5)] {
        assert_eq!(refusal(quota, key, size), None);
    }
    assert!(refusal(quota, "a/refused", 3).is_some());
    for key in ["a/small", "b/other"] {
        quota.release(&key.into());
        assert!(!quota.has_room_for_refused());
    }
    quota.release_unlisted(&[("a/refused".into(), Err(String::new()))]);
    assert!(quota.has_room_for_refused());
    assert_eq!(refusal(quota, "a/refused", 3), None);
    assert!(!quota.has_room_for_refused());
}

#[test]
fn a_shared_set_counts_once_until_its_last_user_is_gone() {
    let quota = &mut new_quota();
    let set = Arc::new(FeatureSet::of_flags(["x".repeat(6 * MIB)].into()));
    for key in ["a/first", "a/second"] {
        let row = Ok((0, vec![set.clone(), set.clone()]));
        assert!(quota.admit(&key.into(), row).is_ok());
    }
    quota.release(&"a/first".into());
    assert!(refusal(quota, "a/plain", 6).is_some());
    quota.release(&"a/second".into());
    assert_eq!(refusal(quota, "a/plain", 10), None);
    assert_eq!(Arc::strong_count(&set), 1);
}
