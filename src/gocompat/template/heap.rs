//! Allocates the values of one render, charges them to its budget, and frees them when it ends.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use super::{
    Data,
    error::StepResult,
    limits::{Budget, MAX_LIST, check_text},
    value::{Buffer, List, ListType, Map, MapEntries, MapType, Value},
};

/// Roughly what the allocator takes for each kind of value, beyond its contents. A slot is
/// counted twice, since vectors and trees keep spare room.
const STRING_BYTES: usize = 32;
const LIST_BYTES: usize = 96;
pub const MAP_BYTES: usize = 768;
const SLOT_BYTES: usize = 2 * size_of::<Value>();
const ENTRY_BYTES: usize = 2 * size_of::<(Arc<str>, Value)>();

/// Keeps a reference to every list and dict that the template makes, and empties them one by one
/// when it is dropped. That way a dict that contains itself does not leak, and freeing a deeply
/// nested list does not overflow the stack.
#[derive(Default)]
pub struct Heap {
    pub budget: Budget,
    buffers: RefCell<Vec<Rc<Buffer>>>,
    maps: RefCell<Vec<Rc<Map>>>,
}

impl Heap {
    pub fn text(&self, text: &str) -> StepResult<Arc<str>> {
        check_text(text.len())?;
        self.budget.allocate(STRING_BYTES + text.len())?;
        Ok(text.into())
    }

    pub fn string(&self, text: impl AsRef<str>) -> StepResult<Value> {
        self.text(text.as_ref()).map(Value::String)
    }

    pub fn list(&self, of: ListType, items: impl IntoIterator<Item = Value>) -> StepResult<Value> {
        self.try_list(of, items.into_iter().map(Ok))
    }

    /// Stops at the first error or limit, so `items` may be endless.
    pub fn try_list(
        &self,
        of: ListType,
        items: impl IntoIterator<Item = StepResult<Value>>,
    ) -> StepResult<Value> {
        self.budget.allocate(LIST_BYTES)?;
        let mut buffer = Vec::new();
        for item in items {
            self.add_slot(buffer.len())?;
            buffer.push(item?);
        }
        let range = 0..buffer.len();
        let buffer = Rc::new(RefCell::new(buffer));
        self.buffers.borrow_mut().push(Rc::clone(&buffer));
        Ok(Value::List(List {
            of,
            is_nil: false,
            buffer,
            range,
        }))
    }

    pub fn strings<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> StepResult<Value> {
        let items = texts.into_iter().map(|text| self.string(text));
        self.try_list(ListType::Strings, items)
    }

    /// Returns `list` with `item` appended. If `list` ends where its buffer does, the buffer is
    /// extended and shared. Other views keep their own ranges, and appending in a loop takes linear
    /// time.
    pub fn append(&self, list: &List, item: Value) -> StepResult<Value> {
        let can_grow = list.of == ListType::Any
            && !list.is_nil
            && list.range.end == list.buffer.borrow().len();
        if !can_grow {
            return self.list(ListType::Any, list.items().iter().cloned().chain([item]));
        }
        self.add_slot(list.len())?;
        list.buffer.borrow_mut().push(item);
        let mut longer = list.clone();
        longer.range.end += 1;
        Ok(Value::List(longer))
    }

    fn add_slot(&self, length: usize) -> StepResult<()> {
        if length >= MAX_LIST {
            return Err(format!("the list would have more than {MAX_LIST} items"));
        }
        self.budget.allocate(SLOT_BYTES)
    }

    pub fn map(&self, of: MapType) -> StepResult<Rc<Map>> {
        self.budget.allocate(MAP_BYTES)?;
        let map = new_map(of, MapEntries::new());
        self.maps.borrow_mut().push(Rc::clone(&map));
        Ok(map)
    }

    pub fn insert(&self, map: &Map, key: Arc<str>, value: Value) -> StepResult<()> {
        self.budget.read(key.len())?;
        let is_new = map.entries.borrow_mut().insert(key, value).is_none();
        self.budget.allocate(if is_new { ENTRY_BYTES } else { 0 })
    }

    /// The entries in key order, for a loop during which the map may change.
    pub fn snapshot(&self, map: &Map) -> StepResult<Vec<(Arc<str>, Value)>> {
        let entries = map.entries.borrow();
        self.budget.allocate(entries.len() * ENTRY_BYTES / 2)?;
        Ok(entries
            .iter()
            .map(|(key, value)| (Arc::clone(key), value.clone()))
            .collect())
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        for buffer in self.buffers.get_mut() {
            buffer.take();
        }
        for map in self.maps.get_mut() {
            map.entries.take();
        }
    }
}

/// Converts the template's input to a value. No function mutates values of these types, so they
/// need no [`Heap`], and they are not charged to the budget.
pub fn data_value(data: &Data) -> Value {
    fn map<'a, T: 'a>(
        of: MapType,
        entries: impl IntoIterator<Item = (&'a String, &'a T)>,
        convert: impl Fn(&T) -> Value,
    ) -> Value {
        let mut converted = MapEntries::new();
        for (key, value) in entries {
            converted.insert(key.as_str().into(), convert(value));
        }
        Value::Map(new_map(of, converted))
    }

    map(MapType::Domains, data, |features| {
        map(MapType::Features, features, |items| {
            let values = items
                .iter()
                .map(|item| map(MapType::Item, item, |text| Value::String((**text).into())));
            Value::List(List {
                of: ListType::Items,
                is_nil: items.is_empty(),
                buffer: Rc::new(RefCell::new(values.collect())),
                range: 0..items.len(),
            })
        })
    })
}

pub fn new_map(of: MapType, entries: MapEntries) -> Rc<Map> {
    Rc::new(Map {
        of,
        entries: RefCell::new(entries),
    })
}
