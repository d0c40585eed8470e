//! Walks a template's tree and writes its output.

mod pipeline;

use gotmpl::parse::{BranchNode, ListNode, Node, PipeNode, TemplateNode};

use super::{
    Data, Rendered, TemplateError,
    error::StepResult,
    functions::RenderRegexes,
    heap::{self, Heap},
    limits::{BoundedString, MAX_CALL_DEPTH},
    print::PLAIN,
    syntax::Tree,
    value::Value,
};

pub fn render(tree: &Tree, data: &Data) -> Rendered {
    let heap = Heap::default();
    let mut run = Renderer {
        tree,
        heap: &heap,
        patterns: RenderRegexes::default(),
        variables: Vec::new(),
        depth: 0,
        line: 1,
        out: BoundedString::default(),
    };
    let text = match run.template("", &heap::data_value(data)) {
        Ok(()) => Ok(run.out.into_string()),
        Err(cause) => Err(TemplateError::at(run.line, &cause)),
    };
    Rendered {
        text,
        steps: heap.budget.steps(),
    }
}

struct Renderer<'a> {
    tree: &'a Tree,
    heap: &'a Heap,
    patterns: RenderRegexes,
    /// The variables of the current template, with the innermost scope last.
    variables: Vec<(&'a str, Value)>,
    depth: usize,
    /// The line that is being executed, for error messages.
    line: usize,
    out: BoundedString,
}

/// How a list of actions ended.
#[derive(PartialEq)]
enum Flow {
    Done,
    Break,
    Continue,
}

impl<'a> Renderer<'a> {
    fn template(&mut self, name: &str, dot: &Value) -> StepResult<()> {
        self.heap.budget.read(name.len())?;
        let body = self.tree.get(name);
        let body = body.ok_or_else(|| format!("template {name:?} is not defined"))?;
        let outer = std::mem::replace(&mut self.variables, vec![("$", dot.clone())]);
        self.list(body, dot)?;
        self.variables = outer;
        Ok(())
    }

    fn list(&mut self, list: &'a ListNode, dot: &Value) -> StepResult<Flow> {
        if self.depth >= MAX_CALL_DEPTH {
            return Err(format!(
                "blocks and template calls nest more than {MAX_CALL_DEPTH} deep"
            ));
        }
        self.depth += 1;
        let mut flow = Flow::Done;
        for node in &list.nodes {
            self.heap.budget.work(1)?;
            flow = self.node(node, dot)?;
            if flow != Flow::Done {
                break;
            }
        }
        self.depth -= 1;
        Ok(flow)
    }

    fn node(&mut self, node: &'a Node, dot: &Value) -> StepResult<Flow> {
        let scope = self.variables.len();
        let flow = match node {
            Node::Text(text) => self.out.push(&text.text).map(|()| Flow::Done),
            // Return early, because variables that an action declares last until the enclosing
            // block ends.
            Node::Action(action) => return self.action(&action.pipe, dot).map(|()| Flow::Done),
            Node::If(_) | Node::With(_) => self.choose(node, dot),
            Node::Range(branch) => self.range(branch, dot),
            Node::Template(call) => self.call_template(call, dot).map(|()| Flow::Done),
            Node::List(list) => self.list(list, dot),
            Node::Define(_) => Ok(Flow::Done),
            Node::Break(_) => Ok(Flow::Break),
            Node::Continue(_) => Ok(Flow::Continue),
        };
        self.variables.truncate(scope);
        flow
    }

    fn action(&mut self, pipe: &'a PipeNode, dot: &Value) -> StepResult<()> {
        match self.pipeline(pipe, dot)? {
            _ if !pipe.decl.is_empty() => Ok(()),
            Value::Nil => self.out.push("<no value>"),
            value => PLAIN.write(&mut self.out, &value),
        }
    }

    fn call_template(&mut self, call: &'a TemplateNode, dot: &Value) -> StepResult<()> {
        let dot = match &call.pipe {
            Some(pipe) => self.pipeline(pipe, dot)?,
            None => Value::Nil,
        };
        self.line = call.pos.line;
        self.template(&call.name, &dot)
    }

    /// Runs an `if` or a `with`. A chain of `else if` is a loop here, so it adds no depth.
    fn choose(&mut self, mut node: &'a Node, dot: &Value) -> StepResult<Flow> {
        while let Node::If(branch) | Node::With(branch) = node {
            let value = self.pipeline(&branch.pipe, dot)?;
            if value.is_true() {
                let is_with = matches!(node, Node::With(_));
                return self.list(&branch.body, if is_with { &value } else { dot });
            }
            let Some(otherwise) = &branch.else_body else {
                break;
            };
            match otherwise.nodes.as_slice() {
                [next @ (Node::If(_) | Node::With(_))] => node = next,
                _ => return self.list(otherwise, dot),
            }
        }
        Ok(Flow::Done)
    }

    fn range(&mut self, branch: &'a BranchNode, dot: &Value) -> StepResult<Flow> {
        let value = self.pipeline(&branch.pipe, dot)?;
        let scope = self.variables.len();
        let mut is_empty = true;
        for (key, item) in self.iterations(value, branch.pipe.decl.len())? {
            is_empty = false;
            self.heap.budget.work(1)?;
            self.bind(&branch.pipe, key, &item)?;
            let flow = self.list(&branch.body, &item)?;
            self.variables.truncate(scope);
            if flow == Flow::Break {
                break;
            }
        }
        match &branch.else_body {
            // In Go, a `break` in the `else` branch ends this range, but a `continue` applies to
            // the outer one.
            Some(otherwise) if is_empty => Ok(match self.list(otherwise, dot)? {
                Flow::Continue => Flow::Continue,
                Flow::Done | Flow::Break => Flow::Done,
            }),
            _ => Ok(Flow::Done),
        }
    }

    /// The key and the item for each iteration of a range over `value`.
    fn iterations(
        &self,
        value: Value,
        variables: usize,
    ) -> StepResult<Box<dyn Iterator<Item = (Value, Value)>>> {
        Ok(match value {
            Value::Nil => Box::new(std::iter::empty()),
            Value::List(list) => Box::new(
                (0..list.len()).map_while(move |at| Some((Value::count(at), list.get(at)?))),
            ),
            Value::Map(map) => {
                let entries = self.heap.snapshot(&map)?.into_iter();
                Box::new(entries.map(|(key, item)| (Value::String(key), item)))
            }
            Value::Int(..) if variables > 1 => {
                return Err("a range over a number takes one variable".into());
            }
            Value::Int(end, of) => {
                Box::new((0..end).map(move |at| (Value::Nil, Value::Int(at, of))))
            }
            other => return Err(format!("cannot range over {}", other.type_name())),
        })
    }

    fn bind(&mut self, pipe: &PipeNode, key: Value, item: &Value) -> StepResult<()> {
        match pipe.decl.as_slice() {
            [item_name] => *self.variable(item_name)? = item.clone(),
            [key_name, item_name] => {
                *self.variable(key_name)? = key;
                *self.variable(item_name)? = item.clone();
            }
            _ => {}
        }
        Ok(())
    }

    fn variable(&mut self, name: &str) -> StepResult<&mut Value> {
        self.heap.budget.read(self.variables.len() * name.len())?;
        let found = self.variables.iter_mut().rfind(|(known, _)| *known == name);
        found
            .map(|(_, value)| value)
            .ok_or_else(|| format!("variable {name} is not defined"))
    }
}
