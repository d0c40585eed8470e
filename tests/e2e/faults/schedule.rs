//! The kinds of fault, and how many of each make a round.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The standby waits for the Lease to expire. After any other kill, the test releases the Lease.
    LeaderKilled,
    LeaderKilledBetweenPatches,
    LeaderKilledInPause,
    /// The leader cannot reach the API server until the other master leads.
    LeaderCutOff,
    StandbyKilled,
    WorkerKilled,
    /// A worker's `features.d` goes away for a while, across a restart.
    SourceLost,
    ApiServerRestarted,
    EtcdRestarted,
    WatchLags,
    WatchExpires,
    /// A burst of 429s with `Retry-After`.
    Throttled,
    /// A burst of 5xx, to requests of any kind.
    ServerErrors,
    /// 5xx to one Node's writes, until its retries are spent.
    NodeRefused,
    /// In this fault and the next three, the API server has applied the write.
    ReplyIsAnError,
    ReplyLost,
    ReplyHangs,
    ReplyHangsPastDeadline,
    MasterLeftHalfOpen,
    WorkerLeftHalfOpen,
    TokenExpires,
    NodeRecreated,
    RivalLabels,
    RivalTaints,
    /// Another writer removes or edits something of nodemark's.
    Drift,
    Paused,
    Resized,
    RulesEdited,
    /// A bad regex and a bad template, across a change of leader.
    RulesBroken,
    /// Deleted, and applied again within seconds.
    RulesRecreated,
    /// This fault and the next two would evict pods from a pool. See [`super::oracle::Mistake`].
    RuleDeleted,
    RuleValueMisspelt,
    TaintRuleAdded,
    /// In this fault and the next three, processes restart while the file is bad.
    MasterConfigMisspelt,
    MasterConfigBroken,
    WorkerConfigMisspelt,
    WorkerConfigBroken,
    /// In this fault and the next, the pool is paused and the leader is killed.
    StateDeleted,
    StateOverwritten,
    /// By another machine, while the first one's worker runs.
    NodeNameReused,
}

/// Each of these makes a master list everything again, which would hide a missed update of a
/// Node. So after the first round, each is in only half of the rounds.
const HEAVY: [Fault; 13] = [
    Fault::LeaderKilledInPause,
    Fault::LeaderKilledBetweenPatches,
    Fault::ApiServerRestarted,
    Fault::EtcdRestarted,
    Fault::RulesEdited,
    Fault::RulesBroken,
    Fault::RuleDeleted,
    Fault::RuleValueMisspelt,
    Fault::TaintRuleAdded,
    Fault::MasterConfigMisspelt,
    Fault::MasterConfigBroken,
    Fault::StateDeleted,
    Fault::StateOverwritten,
];

/// Each of these waits out a timer of 15 to 80 s. They too are in half of the rounds, but
/// never in the first, which is all that CI runs.
const SLOW: [Fault; 4] = [
    Fault::WorkerLeftHalfOpen,
    Fault::ReplyHangsPastDeadline,
    Fault::LeaderKilled,
    Fault::LeaderCutOff,
];

const LIGHT: [(Fault, usize); 23] = [
    (Fault::StandbyKilled, 1),
    (Fault::WorkerKilled, 8),
    (Fault::SourceLost, 3),
    (Fault::WatchLags, 4),
    (Fault::WatchExpires, 3),
    (Fault::Throttled, 4),
    (Fault::ServerErrors, 4),
    (Fault::NodeRefused, 1),
    (Fault::ReplyIsAnError, 3),
    (Fault::ReplyLost, 4),
    (Fault::ReplyHangs, 3),
    (Fault::MasterLeftHalfOpen, 3),
    (Fault::TokenExpires, 3),
    (Fault::NodeRecreated, 4),
    (Fault::RivalLabels, 5),
    (Fault::RivalTaints, 5),
    (Fault::Drift, 5),
    (Fault::Paused, 2),
    (Fault::Resized, 3),
    (Fault::RulesRecreated, 1),
    (Fault::WorkerConfigMisspelt, 1),
    (Fault::WorkerConfigBroken, 1),
    (Fault::NodeNameReused, 3),
];

pub fn all_kinds() -> Vec<Fault> {
    let light = LIGHT.map(|(fault, _)| fault);
    [HEAVY.as_slice(), &SLOW, &light].concat()
}

/// The faults of one round, in order. Rounds count from 1.
pub fn faults_of_round(round: u32, rng: &mut Rng) -> Vec<Fault> {
    let mut faults: Vec<_> = (HEAVY.into_iter())
        .filter(|_| round == 1 || rng.bool())
        .collect();
    faults.extend(SLOW.into_iter().filter(|_| round > 1 && rng.bool()));
    faults.extend(LIGHT.iter().flat_map(|&(fault, n)| vec![fault; n]));
    rng.shuffle(&mut faults);
    // What takes longest starts first, so that the round does not wait for it alone.
    faults.sort_by_key(|fault| match fault {
        Fault::WorkerLeftHalfOpen => 0,
        _ if round > 1 => 1,
        Fault::LeaderKilledInPause
        | Fault::NodeRefused
        | Fault::EtcdRestarted
        | Fault::RuleDeleted
        | Fault::MasterConfigMisspelt => 0,
        // These wait for the other mistakes to end, and any that came after them would wait too.
        Fault::StateDeleted | Fault::StateOverwritten => 2,
        _ => 1,
    });
    faults
}
