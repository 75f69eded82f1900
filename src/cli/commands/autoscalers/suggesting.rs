//! `fleet-metrics autoscalers --suggest`: manifests for the autoscalers that do not work.

use serde_json::{Value, json};

use crate::autoscaler::judgement::{Judgement, severity};
use crate::autoscaler::pitfalls::Severity;
use crate::autoscaler::spec::Autoscaler;
use crate::autoscaler::suggestion::Suggestion;
use crate::terminal::{remark, say, say_json, say_safely};

pub struct Advice<'a> {
    pub autoscaler: &'a Autoscaler,
    pub judgement: &'a Judgement,
    pub suggestion: Result<Suggestion, String>,
}

/// All that is not a manifest goes into comments, or beside JSON to standard error.
pub fn print(all: Vec<Advice<'_>>, as_json: bool) -> anyhow::Result<()> {
    let comment =
        |text: &str| if as_json { remark(text) } else { say_safely(&format!("# {text}")) };
    let (mut manifests, mut is_all_well): (Vec<Value>, bool) = (Vec::new(), true);
    for Advice { autoscaler, judgement, suggestion } in all {
        if severity(judgement.all_notes()) < Severity::Unsafe && suggestion.is_err() {
            continue;
        }
        is_all_well = false;
        if !as_json {
            say("---");
        }
        let place: String =
            autoscaler.member.iter().map(|member| format!(" in {member}")).collect();
        comment(&format!("{}/{}{place}", autoscaler.namespace(), autoscaler.title()));
        let problems = judgement.all_notes().filter(|note| note.0 >= Severity::Unsafe);
        problems.for_each(|(_, text)| comment(&format!("Problem: {text}")));
        match suggestion {
            Ok(Suggestion { manifest, cautions }) => {
                cautions.iter().for_each(|text| comment(&format!("Check: {text}")));
                if !as_json {
                    say(serde_saphyr::to_string(&manifest)?.trim_end());
                }
                manifests.push(manifest);
            }
            Err(why) => comment(&format!("No manifest: {why}")),
        }
    }
    if is_all_well {
        comment("No autoscaler is lacking or unsafe.");
    }
    if as_json {
        say_json(&json!({"apiVersion": "v1", "kind": "List", "items": manifests}));
    }
    Ok(())
}
