//! Reads Prometheus' text format and OpenMetrics, as applications write them.
//!
//! prometheus-parse 0.2.5 is not used for this, because it misreads valid input: it drops
//! `m{path="/u/{id}"} 1` and `job:rate 1`, cuts the value of `a="x,y"` to `x`, and reads
//! `m{a="x} 7 y"} 1` as 7. It also skips bad lines silently, where this reader refuses them.

use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq)]
pub enum Line<'a> {
    /// A `# TYPE` comment: a family's name, and a word such as `counter`.
    Type(Cow<'a, str>, &'a str),
    /// An exemplar is dropped. `time` is as it is written.
    Sample {
        name: Cow<'a, str>,
        labels: Vec<(Cow<'a, str>, Cow<'a, str>)>,
        value: f64,
        time: Option<f64>,
    },
    /// A blank line, or any other comment.
    Other,
}

/// `None` if the line is not valid.
pub fn parse_line(line: &str) -> Option<Line<'_>> {
    let mut cursor = Cursor(line.strip_suffix('\r').unwrap_or(line));
    if cursor.take('#') {
        if cursor.word() != "TYPE" {
            return Some(Line::Other);
        }
        return Some(Line::Type(cursor.name()?, cursor.word()));
    }
    if cursor.is_done() {
        return Some(Line::Other);
    }
    let mut name: Option<Cow<'_, str>> =
        if cursor.0.starts_with('{') { None } else { Some(cursor.name()?) };
    let mut labels: Vec<(Cow<'_, str>, Cow<'_, str>)> = Vec::new();
    if cursor.take('{') {
        while !cursor.take('}') {
            let key: Cow<'_, str> = cursor.name()?;
            if cursor.take('=') {
                labels.push((key, cursor.quoted()?));
            } else if name.replace(key).is_some() {
                // A name that needs quoting stands inside the braces, but there is only one.
                return None;
            }
            if !cursor.take(',') && !cursor.0.starts_with('}') {
                return None;
            }
        }
    }
    let value: f64 = cursor.word().parse().ok()?;
    let mut time: Option<f64> = None;
    if !cursor.is_done() && !cursor.0.starts_with('#') {
        time = Some(cursor.word().parse().ok()?);
    }
    (cursor.is_done() || cursor.take('#')).then_some(Line::Sample {
        name: name?,
        labels,
        value,
        time,
    })
}

/// The rest of a line. Every method first skips blanks.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn is_done(&mut self) -> bool {
        self.run(|byte| matches!(byte, b' ' | b'\t'));
        self.0.is_empty()
    }

    /// `is_part` must treat all the bytes of a character alike.
    fn run(&mut self, is_part: impl Fn(u8) -> bool) -> &'a str {
        let (run, rest) = self.0.split_at(self.0.bytes().take_while(|byte| is_part(*byte)).count());
        self.0 = rest;
        run
    }

    fn take(&mut self, wanted: char) -> bool {
        !self.is_done() && self.0.strip_prefix(wanted).map(|rest| self.0 = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        self.is_done();
        self.run(|byte| !matches!(byte, b' ' | b'\t'))
    }

    fn name(&mut self) -> Option<Cow<'a, str>> {
        if !self.is_done() && self.0.starts_with('"') {
            return self.quoted().filter(|name| !name.is_empty());
        }
        let name: &str =
            self.run(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b':'));
        name.starts_with(|first: char| !first.is_ascii_digit()).then_some(name.into())
    }

    fn quoted(&mut self) -> Option<Cow<'a, str>> {
        self.take('"').then_some(())?;
        let is_plain = |byte: u8| !matches!(byte, b'"' | b'\\');
        let mut text: Cow<'a, str> = self.run(is_plain).into();
        loop {
            let mut rest = self.0.chars();
            if rest.next()? == '"' {
                self.0 = rest.as_str();
                return Some(text);
            }
            match rest.next()? {
                'n' => text.to_mut().push('\n'),
                escaped @ ('"' | '\\') => text.to_mut().push(escaped),
                // OpenMetrics keeps a backslash that escapes nothing.
                other => text.to_mut().extend(['\\', other]),
            }
            self.0 = rest.as_str();
            text.to_mut().push_str(self.run(is_plain));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn sample<'a>(name: &'a str, labels: &[(&'a str, &'a str)], value: f64) -> Option<Line<'a>> {
        let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into()));
        Some(Line::Sample { name: name.into(), labels: labels.collect(), value, time: None })
    }

    #[test]
    fn reads_what_applications_write() {
        for (line, expected) in [
            (r#"m{path="/u/{id}"} 1"#, sample("m", &[("path", "/u/{id}")], 1.0)),
            ("job:rate 1", sample("job:rate", &[], 1.0)),
            (r#"m{a="x} 7 y"} 1"#, sample("m", &[("a", "x} 7 y")], 1.0)),
            (
                r#" m { a = "x,y" , b="q\"\z", } -1.5e3 1700000000000"#,
                sample("m", &[("a", "x,y"), ("b", "q\"\\z")], -1500.0),
            ),
            ("m{} +Inf\r", sample("m", &[], f64::INFINITY)),
            (r#"{"my.métric","a.b"="c"} 2"#, sample("my.métric", &[("a.b", "c")], 2.0)),
            (r#"m_total 3 1.7e9 # {trace="a"} 9 1"#, sample("m_total", &[], 3.0)),
            (r#"# TYPE "my.métric" counter"#, Some(Line::Type("my.métric".into(), "counter"))),
            ("# HELP m \"unbalanced", Some(Line::Other)),
            ("# EOF", Some(Line::Other)),
        ] {
            let mut parsed = parse_line(line);
            if let Some(Line::Sample { time, .. }) = &mut parsed {
                assert_eq!(
                    time.take().is_some(),
                    line.contains(" 1.7e9") || line.contains(" 17"),
                    "{line}"
                );
            }
            assert_eq!(parsed, expected, "{line}");
        }
        for line in [
            "m",
            "m one",
            "m 1 2 3",
            "1m 1",
            "m{a} 1",
            "m{a=b} 1",
            r#"m{a="b" c="d"} 1"#,
            r#"m{a="b 1"#,
            "{} 1",
            "<html>",
        ] {
            assert_eq!(parse_line(line), None, "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn any_sample_comes_back(
            name in "[a-z_:][a-z0-9_:]{0,5}",
            labels in prop::collection::vec(("[a-z_]{1,3}", "[a-z0-9é{}\"\\\\,=# \n]{0,8}"), 0..4),
            value in prop::num::f64::NORMAL,
            time in prop::option::of(0..10_000_000_000_000_u64),
            exemplar in "( # \\{a=\"b\"\\} 1)?",
        ) {
            let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let pairs: Vec<String> = labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text))).collect();
            let stamp = time.map(|it| format!(" {it}")).unwrap_or_default();
            let line = format!("{name}{{{}}} {value:e}{stamp}{exemplar}", pairs.join(","));
            let labels = labels.iter().map(|(key, text)| (key.into(), text.into())).collect();
            let expected = Line::Sample { name: name.as_str().into(), labels, value, time: time.map(|it| it as f64) };
            prop_assert_eq!(parse_line(&line), Some(expected));
        }
    }
}
