//! The names that people know clusters by, and the names that those have as members.

use anyhow::bail;

use crate::inventory::names::member_name;
use crate::model::text::near_matches;

/// Each member's name, with its context's if it has one; `None` if the members are not known.
pub struct Names(Option<Vec<(String, Option<String>)>>);

impl Names {
    pub fn new(members: impl Iterator<Item = (String, Option<String>)>) -> Self {
        Self(Some(members.collect()))
    }

    pub fn unknown() -> Self {
        Self(None)
    }

    /// The context's name, unless two members share that.
    pub fn shown<'a>(&'a self, member: &'a str) -> &'a str {
        let members = || self.0.iter().flatten();
        let context = members().find(|(name, _)| name == member).and_then(|it| it.1.as_deref());
        let is_unique =
            |context: &&str| members().filter(|it| it.1.as_deref() == Some(context)).count() == 1;
        context.filter(is_unique).unwrap_or(member)
    }

    /// The members that these names stand for.
    pub fn pick(&self, given: &[String]) -> anyhow::Result<Vec<String>> {
        let Some(members) = &self.0 else {
            return Ok(given.iter().map(|it| member_name(it)).collect());
        };
        let mut picked: Vec<String> = Vec::new();
        for wanted in given {
            let is_meant = |(name, context): &&(String, Option<String>)| {
                name == wanted || context.as_ref() == Some(wanted)
            };
            let before: usize = picked.len();
            picked.extend(members.iter().filter(is_meant).map(|(name, _)| name.clone()));
            if picked.len() == before {
                let all = members.iter().map(|(name, _)| self.shown(name));
                match &near_matches(wanted, all)[..] {
                    [] => {
                        bail!("there is no cluster {wanted:?}; `fleet-metrics clusters` lists them")
                    }
                    near => {
                        bail!("there is no cluster {wanted:?}; did you mean {}?", near.join(" or "))
                    }
                }
            }
        }
        Ok(picked)
    }
}
