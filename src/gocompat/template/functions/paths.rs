//! Paths as text. Nothing here looks at a file system.

use super::Function;
use crate::gocompat::template::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function("clean osClean", 1..=1, |call| {
        call.string(clean(call.str(0)?))
    }),
    Function("dir osDir", 1..=1, |call| {
        let path = call.str(0)?;
        call.string(clean(&path[..path.len() - last(path).len()]))
    }),
    Function("base osBase", 1..=1, |call| {
        let path = call.str(0)?;
        call.string(match last(path.trim_end_matches('/')) {
            "" if path.is_empty() => ".",
            "" => "/",
            name => name,
        })
    }),
    Function("ext osExt", 1..=1, |call| {
        let name = last(call.str(0)?);
        call.string(name.rfind('.').map_or("", |dot| &name[dot..]))
    }),
    Function("isAbs osIsAbs", 1..=1, |call| {
        Ok(Value::Bool(call.str(0)?.starts_with('/')))
    }),
];

fn last(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn clean(path: &str) -> String {
    let is_absolute = path.starts_with('/');
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            ".." if names.last().is_some_and(|last| *last != "..") => drop(names.pop()),
            ".." if is_absolute => {}
            "" | "." => {}
            name => names.push(name),
        }
    }
    match names.join("/") {
        path if is_absolute => format!("/{path}"),
        path if path.is_empty() => ".".into(),
        path => path,
    }
}
