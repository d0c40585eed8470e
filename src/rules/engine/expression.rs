//! One operator and its operands, ready to test an element.

use std::{
    collections::BTreeSet,
    ops::{
        Bound::{self, Excluded, Included, Unbounded},
        RangeBounds as _,
    },
};

use super::{
    meter::{Exhausted, Meter},
    version::VersionNumber,
};
use crate::{
    api::nfd,
    gocompat::pattern::{MAX_COMPILED_BYTES, Matcher, PatternError, folded_code_points},
};

/// How much of a value is read in one step.
const BYTES_PER_STEP: usize = 64;

/// Why an expression is neither true nor false.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpressionError {
    #[error("unknown op \"{0}\"; use one of {known}", known = nfd::OPERATORS.join(", "))]
    Operator(String),
    #[error("unknown type \"{0}\"; use \"version\", or leave it out for integers")]
    Type(String),
    #[error("op \"{op}\" takes {wanted}, not {given}")]
    Count {
        op: String,
        wanted: &'static str,
        given: usize,
    },
    #[error("\"{operand}\" is not {kind}")]
    Operand { operand: String, kind: &'static str },
    #[error("the first value must be less than the second")]
    EmptyRange,
    #[error(transparent)]
    Pattern(#[from] PatternError),
    // These two messages omit the node's value, so that every node reports the same error.
    #[error("what the node has is not an integer")]
    InputNotInteger,
    #[error("what the node has is not a version")]
    InputNotVersion,
    #[error("the rule is over its budget")]
    OverBudget,
}

impl From<Exhausted> for &ExpressionError {
    fn from(_: Exhausted) -> Self {
        &ExpressionError::OverBudget
    }
}

/// What a set has under one name.
#[derive(Clone, Copy, Debug)]
pub enum Element<'a> {
    Missing,
    Flag,
    Value(&'a str),
}

impl<'a> From<Option<&'a str>> for Element<'a> {
    fn from(value: Option<&'a str>) -> Self {
        value.map_or(Self::Missing, Self::Value)
    }
}

/// A compiled expression. An error in it is stored, and reported only when an element is tested
/// against it. That matches NFD, where a bad operand in a branch that is never taken does no harm.
#[derive(Debug)]
pub enum CompiledExpression {
    Always,
    Exists,
    DoesNotExist,
    /// False for a flag or a missing element, whatever the operands.
    OnValue(Result<ValueTest, ExpressionError>),
    Broken(ExpressionError),
}

/// A test of an attribute's value.
#[derive(Debug)]
pub enum ValueTest {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    InRegexp(Vec<Matcher>),
    Integer(Range<i64>),
    Version(Range<VersionNumber>),
}

type Range<T> = (Bound<T>, Bound<T>);

impl CompiledExpression {
    /// Charges `meter` for each regular expression, and compiles no more once that fails.
    pub fn compile(written: &nfd::Expression, meter: &Meter) -> Self {
        let bare = |expression| no_values(written).map_or_else(Self::Broken, |()| expression);
        let equals =
            |value: &str| no_values(written).map(|()| ValueTest::In([value.into()].into()));
        let set = || some_values(written).map(|values| values.iter().cloned().collect());
        Self::OnValue(match written.op.as_str() {
            "" => return bare(Self::Always),
            "Exists" => return bare(Self::Exists),
            "DoesNotExist" => return bare(Self::DoesNotExist),
            "In" => set().map(ValueTest::In),
            "NotIn" => set().map(ValueTest::NotIn),
            "InRegexp" => patterns(written, meter),
            "IsTrue" => equals("true"),
            "IsFalse" => equals("false"),
            "Gt" | "Ge" | "Lt" | "Le" | "GtLt" | "GeLe" => comparison(written),
            other => return Self::Broken(ExpressionError::Operator(other.into())),
        })
    }

    /// Its error, if the operator or an operand is invalid.
    pub fn problem(&self) -> Option<&ExpressionError> {
        match self {
            Self::Broken(error) | Self::OnValue(Err(error)) => Some(error),
            _ => None,
        }
    }

    /// Whether testing an element can give an error.
    pub fn can_fail(&self) -> bool {
        use ValueTest::{Integer, Version};
        self.problem().is_some() || matches!(self, Self::OnValue(Ok(Integer(_) | Version(_))))
    }

    /// The accepted values, if the expression is a plain list of them, as `In` is.
    pub fn listed(&self) -> Option<&BTreeSet<String>> {
        match self {
            Self::OnValue(Ok(ValueTest::In(values))) => Some(values),
            _ => None,
        }
    }

    /// Whether `element` passes the test.
    pub fn matches(&self, element: Element<'_>, meter: &Meter) -> Result<bool, &ExpressionError> {
        meter.work(1)?;
        match (self, element) {
            (Self::Broken(error), _) => Err(error),
            (Self::Always, _) => Ok(true),
            (Self::Exists, _) => Ok(!matches!(element, Element::Missing)),
            (Self::DoesNotExist, _) => Ok(matches!(element, Element::Missing)),
            (Self::OnValue(test), Element::Value(value)) => test.as_ref()?.matches(value, meter),
            (Self::OnValue(_), Element::Missing | Element::Flag) => Ok(false),
        }
    }
}

impl ValueTest {
    fn matches(&self, value: &str, meter: &Meter) -> Result<bool, &'static ExpressionError> {
        meter.work(value.len() / BYTES_PER_STEP)?;
        match self {
            Self::In(values) => Ok(values.contains(value)),
            Self::NotIn(values) => Ok(!values.contains(value)),
            Self::InRegexp(patterns) => {
                for pattern in patterns {
                    meter.work(pattern.steps(value))?;
                    if pattern.is_match(value) {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            Self::Integer(range) => match value.parse() {
                Ok(number) => Ok(range.contains(&number)),
                Err(_) => Err(&ExpressionError::InputNotInteger),
            },
            Self::Version(range) => match VersionNumber::parse(value) {
                Some(version) => Ok(range.contains(&version)),
                None => Err(&ExpressionError::InputNotVersion),
            },
        }
    }
}

fn wrong_count(written: &nfd::Expression, wanted: &'static str) -> ExpressionError {
    ExpressionError::Count {
        op: written.op.clone(),
        wanted,
        given: written.value.len(),
    }
}

fn no_values(written: &nfd::Expression) -> Result<(), ExpressionError> {
    match written.value.as_slice() {
        [] => Ok(()),
        _ => Err(wrong_count(written, "no values")),
    }
}

fn some_values(written: &nfd::Expression) -> Result<&[String], ExpressionError> {
    match written.value.as_slice() {
        [] => Err(wrong_count(written, "at least one value")),
        values => Ok(values),
    }
}

/// So many case-folded code points take about as long to compile as one byte of a pattern's memory.
const FOLDED_PER_BYTE: usize = 4;

fn patterns(written: &nfd::Expression, meter: &Meter) -> Result<ValueTest, ExpressionError> {
    let compile = |pattern: &String| {
        let charge = |bytes| meter.allocate(bytes).or(Err(ExpressionError::OverBudget));
        // Folding case takes time and no memory. Compiled size is the budget that limits both.
        charge(pattern.len() + folded_code_points(pattern) / FOLDED_PER_BYTE)?;
        let compiled = Matcher::compile(pattern);
        charge(match &compiled {
            Ok(matcher) => matcher.bytes(),
            // Nothing is kept, but the charge limits how often the work is wasted.
            Err(error) if error.is_too_large() => MAX_COMPILED_BYTES,
            Err(_) => 0,
        })?;
        Ok(compiled?)
    };
    let compiled: Result<_, ExpressionError> = some_values(written)?.iter().map(compile).collect();
    Ok(ValueTest::InRegexp(compiled?))
}

fn comparison(written: &nfd::Expression) -> Result<ValueTest, ExpressionError> {
    match written.r#type.as_str() {
        "" => match range(written, "an integer", |text| text.parse().ok())? {
            (Included(low) | Excluded(low), Included(high) | Excluded(high)) if low >= high => {
                Err(ExpressionError::EmptyRange)
            }
            range => Ok(ValueTest::Integer(range)),
        },
        "version" => range(written, "a version", VersionNumber::parse).map(ValueTest::Version),
        other => Err(ExpressionError::Type(other.into())),
    }
}

fn range<T>(
    written: &nfd::Expression,
    kind: &'static str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Range<T>, ExpressionError> {
    let parse = |operand: &str| {
        parse(operand).ok_or_else(|| ExpressionError::Operand {
            operand: operand.into(),
            kind,
        })
    };
    match (written.op.as_str(), written.value.as_slice()) {
        ("Gt", [low]) => Ok((Excluded(parse(low)?), Unbounded)),
        ("Ge", [low]) => Ok((Included(parse(low)?), Unbounded)),
        ("Lt", [high]) => Ok((Unbounded, Excluded(parse(high)?))),
        ("Le", [high]) => Ok((Unbounded, Included(parse(high)?))),
        ("GtLt", [low, high]) => Ok((Excluded(parse(low)?), Excluded(parse(high)?))),
        ("GeLe", [low, high]) => Ok((Included(parse(low)?), Included(parse(high)?))),
        ("GtLt" | "GeLe", _) => Err(wrong_count(written, "two values")),
        _ => Err(wrong_count(written, "one value")),
    }
}
