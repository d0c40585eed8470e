//! Parses a template, and checks that every function and variable in it is defined.

mod check;
mod literal;
mod prepare;

use std::collections::{BTreeMap, btree_map::Entry};

use gotmpl::parse::{ListNode, Parser};

use super::{TemplateError, limits::MAX_SOURCE};

/// In a debug build the parser uses up to 15 kB of stack for each block and 6 kB for each
/// `else if`. A source this short cannot nest deeply enough to matter. A longer one is parsed on a
/// thread with a large stack.
const SHORT_SOURCE: usize = 1_024;
const PARSER_STACK: usize = 16 << 20;

/// The main template, under the empty name, and those that it defines.
pub type Tree = BTreeMap<String, ListNode>;

pub fn parse(source: &str) -> Result<Tree, TemplateError> {
    if source.len() > MAX_SOURCE {
        let message = format!("the template is longer than {MAX_SOURCE} bytes");
        return Err(TemplateError::new(None, &message));
    }
    if source.len() <= SHORT_SOURCE {
        return parse_here(source);
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(PARSER_STACK);
        let parsed = thread
            .spawn_scoped(scope, || parse_here(source))
            .ok()
            .and_then(|thread| thread.join().ok());
        parsed.unwrap_or_else(|| Err(TemplateError::new(None, "the parser's thread failed")))
    })
}

fn parse_here(source: &str) -> Result<Tree, TemplateError> {
    let source = prepare::prepare(source)?;
    let (main, definitions) = Parser::new(&source, "{{", "}}")?.parse()?;

    let mut tree = Tree::from([(String::new(), main)]);
    let mut checker = check::Checker::default();
    tree.values().try_for_each(|main| checker.template(main))?;
    for definition in definitions {
        checker.template(&definition.body)?;
        match tree.entry(definition.name.to_string()) {
            Entry::Vacant(entry) => drop(entry.insert(definition.body)),
            Entry::Occupied(mut entry) if entry.get().is_empty_tree() => {
                entry.insert(definition.body);
            }
            Entry::Occupied(_) if definition.body.is_empty_tree() => {}
            Entry::Occupied(entry) => {
                let message = format!("template {:?} is defined twice", entry.key());
                return Err(TemplateError::at(definition.pos.line, &message));
            }
        }
    }
    checker.finish()?;
    Ok(tree)
}
