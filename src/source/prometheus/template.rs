//! The part of Go's templates that prometheus-adapter's queries use, between `<<` and `>>`.

use anyhow::{Context, bail, ensure};

use super::promql::Matchers;
use crate::model::failure::Failure;

const MAX_DEPTH: usize = 4;

#[derive(Debug)]
pub struct Template(Vec<Piece>);

#[derive(Debug)]
enum Piece {
    Text(String),
    Variable(Variable),
    /// One entry of `.LabelValuesByName`, inside a matcher's string.
    Value {
        label: String,
        is_regex: bool,
    },
    /// Repeated for each label of `.GroupBySlice`.
    Range(Template),
    If(Variable, Template, Template),
}

#[derive(Debug)]
enum Variable {
    Series,
    LabelMatchers,
    GroupBy,
    GroupByAt(usize),
    /// The label of the enclosing `range`.
    Dot,
    Value(String),
}

pub struct Arguments<'a> {
    pub series: &'a str,
    pub matchers: &'a Matchers,
    pub group_by: &'a [&'a str],
}

struct TemplateParser<'a> {
    rest: &'a str,
    /// The text so far, with a letter for each action.
    seen: String,
}

impl Template {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty");
        let (template, ending) =
            TemplateParser { rest: text, seen: String::new() }.block(0, false)?;
        ensure!(ending.is_empty(), "<<{ending}>> belongs to nothing");
        Ok(template)
    }

    pub fn render(&self, arguments: &Arguments<'_>) -> Result<String, Failure> {
        self.render_at(arguments, "")
    }

    fn render_at(&self, arguments: &Arguments<'_>, dot: &str) -> Result<String, Failure> {
        let Arguments { series, matchers, group_by } = arguments;
        let field = |field: &Variable| match field {
            Variable::Series => (*series).to_owned(),
            Variable::LabelMatchers => matchers.text(),
            Variable::GroupBy => group_by.join(","),
            Variable::GroupByAt(position) => {
                group_by.get(*position).copied().unwrap_or_default().to_owned()
            }
            Variable::Dot => dot.to_owned(),
            Variable::Value(label) => matchers.value(label, true).unwrap_or_default(),
        };
        let render = |piece: &Piece| match piece {
            Piece::Text(text) => Ok(text.clone()),
            Piece::Variable(own) => Ok(field(own)),
            Piece::Value { label, is_regex } => matchers.value(label, *is_regex).ok_or_else(|| {
                Failure::unaskable(format!(
                    "its rule needs one value of {label}; compare it with =~"
                ))
            }),
            Piece::Range(body) => {
                group_by.iter().map(|label| body.render_at(arguments, label)).collect()
            }
            Piece::If(test, _, otherwise) if field(test).is_empty() => {
                otherwise.render_at(arguments, dot)
            }
            Piece::If(_, then, _) => then.render_at(arguments, dot),
        };
        self.0.iter().map(render).collect()
    }
}

impl<'a> TemplateParser<'a> {
    /// Returns the action that ended it: `end`, `else`, or none.
    fn block(&mut self, depth: usize, in_range: bool) -> anyhow::Result<(Template, &'a str)> {
        ensure!(depth <= MAX_DEPTH, "it is nested too deeply");
        let mut pieces: Vec<Piece> = Vec::new();
        loop {
            let (text, action) = self.next()?;
            pieces.push(Piece::Text(text.to_owned()));
            self.seen.push_str(text);
            let words: Vec<&str> = action.unwrap_or_default().split_whitespace().collect();
            let field = |words: &[&str]| {
                parse_field(words, in_range).with_context(|| {
                    format!("<<{}>> cannot be evaluated", action.unwrap_or_default())
                })
            };
            let piece: Piece = match words[..] {
                [] if action.is_none() => return Ok((Template(pieces), "")),
                [ending @ ("end" | "else")] => return Ok((Template(pieces), ending)),
                [first, ..] if first.starts_with("/*") => continue,
                ["range", ".GroupBySlice"] => Piece::Range(self.last_block(depth + 1, true)?),
                ["if", ref test @ ..] => match (field(test)?, self.block(depth + 1, in_range)?) {
                    (test, (then, "end")) => Piece::If(test, then, Template(Vec::new())),
                    (test, (then, "else")) => {
                        Piece::If(test, then, self.last_block(depth + 1, in_range)?)
                    }
                    _ => bail!("an <<end>> is missing"),
                },
                _ => match field(&words)? {
                    Variable::Value(label) => self.value(label, &mut pieces)?,
                    other => Piece::Variable(other),
                },
            };
            pieces.push(piece);
            self.seen.push('x');
        }
    }

    fn last_block(&mut self, depth: usize, in_range: bool) -> anyhow::Result<Template> {
        let (template, ending) = self.block(depth, in_range)?;
        ensure!(ending == "end", "an <<end>> is missing");
        Ok(template)
    }

    /// The text up to the next action, and that action.
    fn next(&mut self) -> anyhow::Result<(&'a str, Option<&'a str>)> {
        let Some((text, rest)) = self.rest.split_once("<<") else {
            return Ok((std::mem::take(&mut self.rest), None));
        };
        let (action, rest) = rest.split_once(">>").context("a << is not closed")?;
        let (text, action) =
            action.strip_prefix("- ").map_or((text, action), |it| (text.trim_end(), it));
        let (action, rest) =
            action.strip_suffix(" -").map_or((action, rest), |it| (it, rest.trim_start()));
        self.rest = rest;
        Ok((text, Some(action.trim())))
    }

    /// A caller's values may stand only in a matcher's string. Where they are all of it, `=` becomes
    /// `=~`, since we ask for all objects at once.
    fn value(&mut self, label: String, pieces: &mut [Piece]) -> anyhow::Result<Piece> {
        let misplaced =
            || format!("the values of {label} are not inside the quotes of a label matcher");
        let (start, quote): (usize, char) = open_string(&self.seen).with_context(misplaced)?;
        let before: &str = self.seen[..start].trim_end();
        let mut is_regex: bool = before.ends_with("=~") || before.ends_with("!~");
        ensure!(is_regex || before.ends_with('='), misplaced());
        let is_all: bool = start + 1 == self.seen.len() && self.rest.starts_with(quote);
        if let Some(Piece::Text(text)) = pieces.last_mut().filter(|_| is_all && !is_regex)
            && let Some(head) = text.trim_end_matches(quote).trim_end().strip_suffix('=')
        {
            *text = format!("{head}{}{quote}", if head.ends_with('!') { "~" } else { "=~" });
            is_regex = true;
        }
        Ok(Piece::Value { label, is_regex })
    }
}

fn parse_field(words: &[&str], in_range: bool) -> Option<Variable> {
    Some(match words {
        [".Series"] if !in_range => Variable::Series,
        [".LabelMatchers"] if !in_range => Variable::LabelMatchers,
        [".GroupBy"] if !in_range => Variable::GroupBy,
        ["."] if in_range => Variable::Dot,
        ["index", ".GroupBySlice", position] => Variable::GroupByAt(position.parse().ok()?),
        ["index", ".LabelValuesByName", label] if label.starts_with(['"', '`']) => {
            Variable::Value(label.trim_matches(['"', '`']).to_owned())
        }
        [path] => Variable::Value(path.strip_prefix(".LabelValuesByName.")?.to_owned()),
        _ => return None,
    })
}

/// Where the PromQL string that is open at the end of `text` begins, and its quote.
fn open_string(text: &str) -> Option<(usize, char)> {
    let (mut open, mut characters): (Option<(usize, char)>, _) = (None, text.char_indices());
    while let Some((position, character)) = characters.next() {
        match (open, character) {
            (None, '"' | '\'' | '`') => open = Some((position, character)),
            (None, '#') => _ = characters.find(|(_, next)| *next == '\n'),
            (Some((_, '"' | '\'')), '\\') => _ = characters.next(),
            (Some((_, quote)), _) if quote == character => open = None,
            _ => {}
        }
    }
    open
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn render(template: &str) -> String {
        let matchers = Matchers::of(&"verb in (a.b,c)".parse().unwrap()).unwrap().unwrap();
        let matchers = matchers.in_namespace("ns", "shop").unwrap().having("pod");
        let arguments =
            Arguments { series: "hits", matchers: &matchers, group_by: &["pod", "cluster"] };
        match Template::parse(template) {
            Ok(template) => template.render(&arguments).unwrap_or_else(|cause| cause.to_string()),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn what_is_evaluated_and_what_is_refused() {
        for (template, expected) in [
            (
                "sum(<<.Series>>{<< .LabelMatchers >>}) by (<<.GroupBy>>)",
                r#"sum(hits{verb=~"a[.]b|c",ns="shop",pod!=""}) by (pod,cluster)"#,
            ),
            ("a <<- /* why */ ->>\n b<<index .GroupBySlice 1>>", "abcluster"),
            ("<<range .GroupBySlice>><<.>>;<<end>>", "pod;cluster;"),
            ("<<if .LabelValuesByName.x>>a<<else>>b<<end>><<if .Series>>c<<end>>", "bc"),
            (r#"{p = "<<index .LabelValuesByName "pod">>"}"#, r#"{p =~".+"}"#),
            ("{v!='<<.LabelValuesByName.verb>>'}", "{v!~'(?:a[.]b|c)'}"),
            (r#"{q="<<.LabelValuesByName.ns>>-jobs"}"#, r#"{q="shop-jobs"}"#),
            (
                r#"{q="x-<<.LabelValuesByName.pod>>"}"#,
                "cannot be asked: its rule needs one value of pod; compare it with =~",
            ),
            (
                r#"{a="\""} > <<.LabelValuesByName.verb>>"#,
                "the values of verb are not inside the quotes of a label matcher",
            ),
            (
                r#"f("<<.LabelValuesByName.verb>>")"#,
                "the values of verb are not inside the quotes of a label matcher",
            ),
            ("<<.Series | printf>>", "<<.Series | printf>> cannot be evaluated"),
            ("<<.Serie>>", "<<.Serie>> cannot be evaluated"),
            ("<<if .Series>>", "an <<end>> is missing"),
            ("<<end>>", "<<end>> belongs to nothing"),
            ("<<.Series", "a << is not closed"),
        ] {
            assert_eq!(render(template), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn any_text_is_refused_or_fully_evaluated(
            text in r#"(<<(-? ?)(\.Series|\.|end|else|if \.Series|range \.GroupBySlice|\.LabelValuesByName\.ns)( -)?>>|[é"'=~\\# ]){1,12}"#,
        ) {
            prop_assert!(Template::parse(&text).is_err() || !render(&text).contains("<<"));
        }
    }
}
