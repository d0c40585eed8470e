//! The checks that Go makes while parsing and `gotmpl` leaves out.

use gotmpl::parse::{BranchNode, Expr, ListNode, Node, PipeNode, SmolStr};

use crate::gocompat::template::{TemplateError, functions};

type CheckResult = Result<(), TemplateError>;

#[derive(Default)]
pub struct Checker {
    variables: Vec<SmolStr>,
    /// The first use of an unsupported Sprig function. It is reported only if there is no other
    /// error, so it tells the user that the template is otherwise valid.
    unsupported: Option<TemplateError>,
}

impl Checker {
    pub fn template(&mut self, body: &ListNode) -> CheckResult {
        self.variables = vec!["$".into()];
        self.list(body, false)
    }

    pub fn finish(self) -> CheckResult {
        self.unsupported.map_or(Ok(()), Err)
    }

    fn list(&mut self, list: &ListNode, in_range: bool) -> CheckResult {
        for node in &list.nodes {
            match node {
                Node::Action(action) => self.pipeline(&action.pipe),
                Node::If(branch) | Node::With(branch) => self.branch(branch, in_range, in_range),
                Node::Range(branch) => self.branch(branch, true, in_range),
                Node::Template(call) => call.pipe.iter().try_for_each(|pipe| self.pipeline(pipe)),
                Node::List(list) => self.list(list, in_range),
                Node::Break(at) | Node::Continue(at) if !in_range => Err(TemplateError::at(
                    at.line,
                    "break and continue belong inside a range",
                )),
                Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => Ok(()),
            }?;
        }
        Ok(())
    }

    fn branch(&mut self, branch: &BranchNode, body_in_range: bool, in_range: bool) -> CheckResult {
        let scope = self.variables.len();
        self.pipeline(&branch.pipe)?;
        self.list(&branch.body, body_in_range)?;
        if let Some(body) = &branch.else_body {
            self.list(body, in_range)?;
        }
        self.variables.truncate(scope);
        Ok(())
    }

    fn pipeline(&mut self, pipe: &PipeNode) -> CheckResult {
        self.variables.extend(pipe.decl.iter().cloned());
        for (stage, command) in pipe.commands.iter().enumerate() {
            if let (1.., Some(first)) = (stage, command.args.first())
                && let Expr::Bool(at, _)
                | Expr::Dot(at)
                | Expr::Nil(at)
                | Expr::Number(at, _)
                | Expr::String(at, _) = first
            {
                return Err(TemplateError::at(at.line, "a function must follow |"));
            }
            for argument in &command.args {
                self.expression(argument)?;
            }
        }
        Ok(())
    }

    fn expression(&mut self, expression: &Expr) -> CheckResult {
        match expression {
            Expr::Pipe(_, pipe) => self.pipeline(pipe),
            Expr::Chain(_, inner, _) => self.expression(inner),
            Expr::Variable(at, name, _) if !self.variables.contains(name) => Err(
                TemplateError::at(at.line, &format!("variable {name} is not defined")),
            ),
            Expr::Identifier(at, name) if functions::is_unsupported(name) => {
                self.unsupported
                    .get_or_insert_with(|| TemplateError::unsupported_function(at.line, name));
                Ok(())
            }
            Expr::Identifier(at, name) if functions::find(name).is_none() => {
                let hint = functions::nearest(name).map(|near| format!("; did you mean {near:?}?"));
                let hint = hint.unwrap_or_default();
                let message = format!("function {name:?} is not defined{hint}");
                Err(TemplateError::at(at.line, &message))
            }
            _ => Ok(()),
        }
    }
}
