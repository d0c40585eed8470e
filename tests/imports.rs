//! Checks that the product's modules import each other one way, as `docs/architecture.md` says.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{Attribute, Item, UseTree, visit::Visit};

/// For some modules, the order of their children. A child may import only those in later groups.
const LAYERS: [(&str, &[&[&str]]); 2] = [
    (
        "crate",
        &[
            &["cli", "bench"],
            &["master", "worker"],
            &["devices"],
            &["rules"],
            &["api", "ops"],
            &["files", "queue"],
            &["gocompat"],
            &["features"],
            &["interner", "memo", "text"],
        ],
    ),
    (
        "crate::master",
        &[
            &["run", "prune"],
            &["term", "fpga"],
            &["server"],
            &["admin"],
            &["controllers"],
            &["guards"],
            &["cache"],
            &["blocking"],
            &["events", "jobs", "state"],
            &["config", "key", "leader", "metrics"],
        ],
    ),
];

/// What `src/rules` must not import, so that it stays pure.
const NOT_FOR_RULES: [&str; 6] = [
    "crate::api::cluster",
    "crate::api::v1",
    "kube",
    "prost",
    "tokio",
    "tonic",
];

/// A path such as `crate::master::cache`, by segment.
type Segments = Vec<String>;

/// What one module names, less its tests.
#[derive(Default)]
struct Module {
    children: BTreeSet<String>,
    /// What each `use` brings into scope, by the name that it gets there.
    imports: BTreeMap<String, Segments>,
    /// Every path, as it is written.
    paths: Vec<Segments>,
}

impl Module {
    fn parse(source: &str) -> Self {
        let mut module = Self::default();
        module.visit_file(&syn::parse_file(source).unwrap());
        module
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (item, name) = match tree {
            UseTree::Path(next) => {
                path.push(next.ident.to_string());
                return self.add_use(path, &next.tree);
            }
            UseTree::Group(group) => {
                return (group.items.iter()).for_each(|it| self.add_use(path.clone(), it));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((item != "self").then(|| item.to_string()));
        let name = name.unwrap_or_else(|| path.last().unwrap().clone());
        self.imports.insert(name, path.clone());
        self.paths.push(path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes
        .iter()
        .filter_map(|it| it.meta.require_list().ok());
    lists
        .filter(|list| list.path.is_ident("cfg"))
        .any(|list| list.tokens.to_string().contains("test"))
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(it) if is_for_tests(&it.attrs) => {}
            Item::Use(it) if is_for_tests(&it.attrs) => {}
            Item::Mod(it) if it.content.is_none() => {
                self.children.insert(it.ident.to_string());
            }
            Item::Use(it) => self.add_use(Vec::new(), &it.tree),
            _ => syn::visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|it| it.ident.to_string());
        if segments.len() > 1 {
            self.paths.push(segments.collect());
        }
        syn::visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    /// `read` gives the source of the module at a path.
    fn load(read: impl Fn(&[String]) -> String) -> Self {
        let (mut loaded, mut pending) = (Self::default(), vec![vec!["crate".to_owned()]]);
        while let Some(path) = pending.pop() {
            let module = Module::parse(&read(&path));
            let children = module.children.iter().cloned();
            pending.extend(children.map(|child| [path.clone(), vec![child]].concat()));
            loaded.0.insert(path, module);
        }
        loaded
    }

    /// The full path of what `written` names in the module `from`, through any re-exports.
    fn resolve(&self, from: &[String], written: &[String]) -> Segments {
        let here = &self.0[from];
        let first = written[0].as_str();
        // `use tokio;` and `use anyhow::anyhow;` name another crate, and not themselves.
        let is_imported = here.imports.get(first).is_some_and(|it| it[0] != first);
        let is_relative = matches!(first, "self" | "super") || here.children.contains(first);
        if !is_imported && !is_relative && first != "crate" {
            return written.to_vec();
        }
        let mut path = from.to_vec();
        for segment in written {
            let module = self
                .0
                .get(&path)
                .filter(|it| !it.children.contains(segment));
            match (
                segment.as_str(),
                module.and_then(|it| it.imports.get(segment)),
            ) {
                ("crate", _) => path.truncate(1),
                ("super", _) => path.truncate(path.len() - 1),
                ("self", _) => {}
                (_, Some(import)) => path = self.resolve(&path, import),
                (_, None) => path.push(segment.clone()),
            }
        }
        path
    }

    /// Each module, with the full path of each thing that it names.
    fn imports(&self) -> impl Iterator<Item = (&Segments, Segments)> {
        self.0.iter().flat_map(move |(from, module)| {
            (module.paths.iter()).map(move |written| (from, self.resolve(from, written)))
        })
    }

    /// Each pair of modules with one parent, of which the first, or a module in it, imports the second.
    fn sibling_imports(&self) -> BTreeSet<(&[String], &[String])> {
        let siblings = self.imports().filter_map(|(from, to)| {
            let depth = 1 + from.iter().zip(&to).position(|(a, b)| a != b)?;
            let (to, _) = self.0.get_key_value(&to[..depth])?;
            Some((&from[..depth], to.as_slice()))
        });
        siblings.collect()
    }

    fn imports_that_point_up(&self) -> Vec<String> {
        let points_up = |(from, to): &(&[String], &[String])| {
            let parent = from[..from.len() - 1].join("::");
            let Some((_, layers)) = LAYERS.iter().find(|(name, _)| *name == parent) else {
                return false;
            };
            let [from, to] = [from, to].map(|path| {
                let name = path.last().unwrap().as_str();
                layers.iter().position(|layer| layer.contains(&name))
            });
            from.is_none() || from >= to
        };
        describe(self.sibling_imports().into_iter().filter(points_up))
    }

    fn imports_in_cycles(&self) -> Vec<String> {
        let mut edges = self.sibling_imports();
        // An edge is in no cycle if nothing leads to its start, or on from its end.
        loop {
            let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().copied().unzip();
            let before = edges.len();
            edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
            if edges.len() == before {
                return describe(edges);
            }
        }
    }

    fn impure_imports_of_rules(&self) -> Vec<String> {
        let is_impure = |to: &Segments| {
            (1..=to.len()).any(|depth| NOT_FOR_RULES.contains(&to[..depth].join("::").as_str()))
        };
        let found: BTreeSet<_> = self
            .imports()
            .filter(|(from, to)| from.get(1).is_some_and(|it| it == "rules") && is_impure(to))
            .collect();
        describe(found.iter().map(|(from, to)| (&from[..], &to[..])))
    }
}

fn describe<'a>(imports: impl IntoIterator<Item = (&'a [String], &'a [String])>) -> Vec<String> {
    let line = |(from, to): (&[String], &[String])| {
        format!("{} imports {}", from.join("::"), to.join("::"))
    };
    imports.into_iter().map(line).collect()
}

fn product() -> Crate {
    Crate::load(|path| {
        let base = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("src")
            .join(path[1..].join("/"));
        let files = [
            base.join("lib.rs"),
            base.join("mod.rs"),
            base.with_extension("rs"),
        ];
        fs::read_to_string(files.iter().find(|it| it.is_file()).unwrap()).unwrap()
    })
}

#[test]
fn imports_point_down_the_layers() {
    let found = product().imports_that_point_up();
    assert!(found.is_empty(), "against LAYERS: {found:#?}");
}

#[test]
fn no_modules_import_each_other_in_a_cycle() {
    let found = product().imports_in_cycles();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn the_rules_know_no_client_runtime_or_grpc_type() {
    let found = product().impure_imports_of_rules();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn each_check_finds_a_breach_also_through_a_re_export_but_not_in_a_test() {
    let broken = Crate::load(|path| {
        match path.last().unwrap().as_str() {
            "crate" => "mod worker; mod rules; mod text; pub use worker::Config;",
            "worker" => "use crate::{rules::Rule, text};",
            "rules" => "fn f(_: super::Config, _: tonic::Status) {}",
            _ => "#[cfg(test)] mod tests { use crate::worker; }",
        }
        .to_owned()
    });
    let upwards = "crate::rules imports crate::worker";
    assert_eq!(broken.imports_that_point_up(), [upwards]);
    assert_eq!(
        broken.imports_in_cycles(),
        [upwards, "crate::worker imports crate::rules"]
    );
    assert_eq!(
        broken.impure_imports_of_rules(),
        ["crate::rules imports tonic::Status"]
    );
}
