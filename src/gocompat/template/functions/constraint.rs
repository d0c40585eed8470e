//! Version constraints in the syntax of Masterminds/semver 3.4, such as `>=1.2, <2 || ^3.1`.

use crate::gocompat::template::error::StepResult;
use crate::gocompat::template::version::{self, SemVer};

const SPACE: [char; 5] = [' ', '\t', '\n', '\x0c', '\r'];

/// Alternatives, each of terms that must all hold.
pub struct Constraint(Vec<Vec<Comparator>>);

#[derive(Clone, Copy, PartialEq)]
enum Operator {
    Equal,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
    Tilde,
    Caret,
}

/// An operator comes before any other that is a prefix of it, so that the longest one matches.
const OPERATORS: [(&str, Operator); 11] = [
    (">=", Operator::GreaterOrEqual),
    ("=>", Operator::GreaterOrEqual),
    ("<=", Operator::LessOrEqual),
    ("=<", Operator::LessOrEqual),
    ("!=", Operator::NotEqual),
    ("~>", Operator::Tilde),
    (">", Operator::Greater),
    ("<", Operator::Less),
    ("~", Operator::Tilde),
    ("^", Operator::Caret),
    ("=", Operator::Equal),
];

struct Comparator {
    operator: Operator,
    /// With zeros for the numbers that are left open.
    bound: SemVer,
    /// How many numbers are given: two in both `1.2` and `1.2.x`.
    given: usize,
}

impl Constraint {
    pub fn parse(text: &str) -> StepResult<Self> {
        let alternatives: Option<_> = text
            .split("||")
            .enumerate()
            .map(|(at, text)| terms(text, at == 0 || text.starts_with(SPACE)))
            .collect();
        alternatives
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a version constraint"))
    }

    /// Whether `version` satisfies the constraint. A prerelease can only satisfy an alternative
    /// that mentions a prerelease.
    pub fn allows(&self, version: &SemVer) -> bool {
        self.0.iter().any(|terms| {
            let names_prerelease = terms.iter().any(|term| !term.bound.prerelease.is_empty());
            (version.prerelease.is_empty() || names_prerelease)
                && terms.iter().all(|term| term.allows(version))
        })
    }
}

/// Parses one alternative. Terms are separated by spaces or a comma, and `a - b` means `>=a, <=b`.
/// Sprig misreads a range that follows `||` with no space, or another term with no comma, so those
/// are refused.
fn terms(text: &str, mut allows_range: bool) -> Option<Vec<Comparator>> {
    let mut terms = Vec::new();
    let mut rest = text.trim_start_matches(SPACE);
    loop {
        let written = OPERATORS
            .iter()
            .find_map(|&(sign, operator)| Some((operator, rest.strip_prefix(sign)?)));
        let (operator, after) = written.unwrap_or((Operator::Equal, rest));
        let (bound, after) = word(after);
        let range = after.strip_prefix('-').filter(|end| end.starts_with(SPACE));
        if let (true, None, Some(end)) = (allows_range, written, range) {
            let (end, after) = word(end);
            terms.push(Comparator::new(Operator::GreaterOrEqual, bound)?);
            terms.push(Comparator::new(Operator::LessOrEqual, end)?);
            rest = after;
        } else {
            terms.push(Comparator::new(operator, bound)?);
            allows_range = after.starts_with(',');
            rest = after;
        }
        if rest.is_empty() {
            return Some(terms);
        }
        rest = rest
            .strip_prefix(',')
            .unwrap_or(rest)
            .trim_start_matches(SPACE);
    }
}

/// The next word and what follows it, without the spaces around it.
fn word(text: &str) -> (&str, &str) {
    let text = text.trim_start_matches(SPACE);
    let end = text.find(|c| c == ',' || SPACE.contains(&c));
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_start_matches(SPACE))
}

impl Comparator {
    fn new(operator: Operator, text: &str) -> Option<Self> {
        let [numbers, prerelease, _] = version::split(text)?;
        let mut numbers: Vec<&str> = numbers.splitn(3, '.').collect();
        let is_valid = |number: &&str| {
            !number.is_empty()
                && number
                    .chars()
                    .all(|c| c.is_ascii_digit() || "xX*".contains(c))
        };
        if !numbers.iter().all(is_valid) {
            return None;
        }
        let open = numbers.iter().position(|n| matches!(*n, "x" | "X" | "*"));
        let given = open.unwrap_or(numbers.len());
        numbers.truncate(given);
        numbers.resize(3, "0");
        let mark = if prerelease.is_empty() { "" } else { "-" };
        let bound = SemVer::parse(&format!("{}{mark}{prerelease}", numbers.join("."))).ok()?;
        Some(Self {
            operator,
            bound,
            given,
        })
    }

    fn allows(&self, version: &SemVer) -> bool {
        let order = version.compare(&self.bound);
        let order_of = |count: usize| version.numbers[..count].cmp(&self.bound.numbers[..count]);
        let shares = |count: usize| order.is_ge() && order_of(count).is_eq();
        match (self.operator, self.given) {
            (Operator::GreaterOrEqual, _) | (Operator::Equal, 0) => order.is_ge(),
            (Operator::Less, _) => order.is_lt(),
            (Operator::Greater, 0 | 3) => order.is_gt(),
            (Operator::Greater, given) => order_of(given).is_gt(),
            (Operator::LessOrEqual, 3) => order.is_le(),
            (Operator::LessOrEqual, 0) => order_of(2).is_le(),
            (Operator::LessOrEqual, given) => order_of(given).is_le(),
            (Operator::Equal, 3) => order.is_eq(),
            (Operator::NotEqual, 1) => order_of(1).is_ne(),
            (Operator::NotEqual, 2) => {
                order_of(2).is_ne() || version.prerelease != self.bound.prerelease
            }
            (Operator::NotEqual, _) => order.is_ne(),
            (Operator::Tilde, 0 | 3) if self.bound.numbers == [0; 3] => order.is_ge(),
            (Operator::Tilde | Operator::Equal, given) => shares(given.min(2)),
            (Operator::Caret, given) => shares(match self.bound.numbers {
                [major, ..] if major > 0 || given == 1 => 1,
                [_, minor, _] if minor > 0 || given == 2 => 2,
                _ => 3,
            }),
        }
    }
}
