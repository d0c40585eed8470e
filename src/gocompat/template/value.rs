//! The values of a running template, each with the type that it has in Go.

use std::{
    cell::{Ref, RefCell},
    collections::BTreeMap,
    ops::Range,
    rc::Rc,
    sync::Arc,
};

use super::{
    error::StepResult,
    limits::{Budget, deeper},
    version::SemVer,
};

/// A Go value in a running template.
#[derive(Clone)]
pub enum Value {
    Nil,
    Bool(bool),
    Int(i128, IntType),
    Float(f64),
    String(Arc<str>),
    List(List),
    Map(Rc<Map>),
    Version(Rc<SemVer>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IntType {
    Int,
    Int64,
    Uint8,
    Uint64,
}

/// The Go type of a list's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListType {
    Any,
    Strings,
    Ints,
    Lists,
    Items,
}

/// The Go type of a map.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MapType {
    /// The only type that Sprig's dict functions take.
    Dict,
    /// The result of `split`.
    Strings,
    /// This and the next two are the levels of the template's input: `.`, `.domain` and one item.
    Domains,
    Features,
    Item,
}

pub type Buffer = RefCell<Vec<Value>>;
pub type MapEntries = BTreeMap<Arc<str>, Value>;

/// A view of a buffer that other lists may share, as a Go slice is. A buffer never shrinks while
/// a template runs.
#[derive(Clone)]
pub struct List {
    pub of: ListType,
    /// Go distinguishes a nil list from an empty one in JSON and in comparisons.
    pub is_nil: bool,
    pub buffer: Rc<Buffer>,
    pub range: Range<usize>,
}

impl List {
    pub fn nil(of: ListType) -> Self {
        Self {
            of,
            is_nil: true,
            buffer: Rc::default(),
            range: 0..0,
        }
    }

    pub fn items(&self) -> Ref<'_, [Value]> {
        Ref::map(self.buffer.borrow(), |buffer| &buffer[self.range.clone()])
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn get(&self, index: usize) -> Option<Value> {
        self.items().get(index).cloned()
    }
}

pub struct Map {
    pub of: MapType,
    pub entries: RefCell<MapEntries>,
}

impl Map {
    pub fn get(&self, key: &str) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }
}

impl Value {
    pub fn int(number: i64) -> Self {
        Self::Int(number.into(), IntType::Int)
    }

    pub fn int64(number: i64) -> Self {
        Self::Int(number.into(), IntType::Int64)
    }

    pub fn count(number: usize) -> Self {
        Self::Int(number as i128, IntType::Int)
    }

    pub fn empty_string() -> Self {
        Self::String(Arc::default())
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Nil)
    }

    /// Whether `if` takes its branch, and the opposite of Sprig's `empty`.
    pub fn is_true(&self) -> bool {
        match self {
            Self::Nil => false,
            Self::Bool(value) => *value,
            Self::Int(number, _) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::Version(_) => true,
            Self::String(_) | Self::List(_) | Self::Map(_) => self.len() != Some(0),
        }
    }

    pub fn len(&self) -> Option<usize> {
        match self {
            Self::String(text) => Some(text.len()),
            Self::List(list) => Some(list.len()),
            Self::Map(map) => Some(map.entries.borrow().len()),
            _ => None,
        }
    }

    /// The bytes of text that a function reads when it takes this value, not counting its elements.
    pub fn bytes(&self) -> usize {
        match self {
            Self::String(text) => text.len(),
            Self::Version(version) => version.original.len(),
            _ => 0,
        }
    }

    /// What `%T` prints under NFD.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Nil => "<nil>",
            Self::Bool(_) => "bool",
            Self::Int(_, IntType::Int) => "int",
            Self::Int(_, IntType::Int64) => "int64",
            Self::Int(_, IntType::Uint8) => "uint8",
            Self::Int(_, IntType::Uint64) => "uint64",
            Self::Float(_) => "float64",
            Self::String(_) => "string",
            Self::List(list) => match list.of {
                ListType::Any => "[]interface {}",
                ListType::Strings => "[]string",
                ListType::Ints => "[]int",
                ListType::Lists => "[][]interface {}",
                ListType::Items => "[]nodefeaturerule.MatchedElement",
            },
            Self::Map(map) => match map.of {
                MapType::Dict => "map[string]interface {}",
                MapType::Strings => "map[string]string",
                MapType::Domains => "nodefeaturerule.matchedFeatures",
                MapType::Features => "nodefeaturerule.domainMatchedFeatures",
                MapType::Item => "nodefeaturerule.MatchedElement",
            },
            Self::Version(version) if version.is_pointer => "*semver.Version",
            Self::Version(_) => "semver.Version",
        }
    }

    pub fn kind_name(&self) -> &'static str {
        match self {
            Self::Nil => "invalid",
            Self::List(_) => "slice",
            Self::Map(_) => "map",
            Self::Version(version) if version.is_pointer => "ptr",
            Self::Version(_) => "struct",
            scalar => scalar.type_name(),
        }
    }

    /// Go's `reflect.DeepEqual`: types count, so an `int` never equals an `int64`.
    pub fn deep_equals(&self, other: &Self, budget: &Budget) -> StepResult<bool> {
        self.equals_at(other, budget, 0)
    }

    #[expect(clippy::float_cmp, reason = "`deepEqual` is exact")]
    fn equals_at(&self, other: &Self, budget: &Budget, depth: usize) -> StepResult<bool> {
        budget.read(self.bytes().min(other.bytes()))?;
        Ok(match (self, other) {
            (Self::Nil, Self::Nil) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a, a_type), Self::Int(b, b_type)) => a == b && a_type == b_type,
            (Self::Float(a), Self::Float(b)) => a == b,
            (Self::String(a), Self::String(b)) => a == b,
            (Self::Version(a), Self::Version(b)) => a == b,
            (Self::List(a), Self::List(b))
                if (a.of, a.is_nil, a.len()) == (b.of, b.is_nil, b.len()) =>
            {
                for (a, b) in a.items().iter().zip(b.items().iter()) {
                    if !a.equals_at(b, budget, deeper(depth)?)? {
                        return Ok(false);
                    }
                }
                true
            }
            (Self::Map(a), Self::Map(b)) if Rc::ptr_eq(a, b) => true,
            (Self::Map(a), Self::Map(b)) if a.of == b.of && self.len() == other.len() => {
                for (a, b) in a.entries.borrow().iter().zip(b.entries.borrow().iter()) {
                    budget.read(a.0.len())?;
                    if a.0 != b.0 || !a.1.equals_at(b.1, budget, deeper(depth)?)? {
                        return Ok(false);
                    }
                }
                true
            }
            _ => false,
        })
    }
}
