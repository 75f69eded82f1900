//! What is read from a Prometheus: our own named queries, and prometheus-adapter's rules.

use anyhow::{Context, anyhow, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::analysis::Traits;
use super::promql::is_quotable;
use super::resources::{DeclaredMapping, Mapping};
use super::template::Template;
use crate::model::duration::GoDuration;
use crate::model::pattern::matches_pattern;
use crate::model::query::Api;
use crate::model::text::{decode_file, is_path_segment, only_document};

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct DeclaredQuery {
    name: String,
    query: String,
    scope: Option<String>,
}

pub struct NamedQuery {
    pub name: String,
    pub query: String,
    /// Whether it is evaluated over the whole store, and not for each member.
    pub is_fleet_wide: bool,
    pub traits: Traits,
}

#[derive(Default)]
pub struct Rules {
    pub queries: Vec<NamedQuery>,
    /// For custom and for external metrics. Of two that give one name, the later counts.
    pub discovered: Vec<AdapterRule>,
    pub usage: Option<UsageRules>,
}

pub struct AdapterRule {
    pub api: Api,
    pub series_query: String,
    /// Each with whether a series' name has to match it.
    filters: Vec<(Regex, bool)>,
    name_pattern: Regex,
    name_form: String,
    pub mapping: Mapping,
    /// False for an external metric that is the same in every namespace.
    pub is_namespaced: bool,
    pub template: Template,
}

pub struct UsageRules {
    /// For CPU and for memory.
    pub rules: [UsageRule; 2],
    pub window: GoDuration,
}

pub struct UsageRule {
    pub container_query: Template,
    pub node_query: Template,
    pub container_label: String,
    pub mapping: Mapping,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct AdapterFile {
    rules: Option<Vec<DeclaredRule>>,
    external_rules: Option<Vec<DeclaredRule>>,
    resource_rules: Option<DeclaredUsage>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct DeclaredRule {
    series_query: String,
    series_filters: Option<Vec<Filter>>,
    resources: Option<DeclaredMapping>,
    name: Option<Naming>,
    metrics_query: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    is: Option<String>,
    is_not: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Naming {
    matches: Option<String>,
    r#as: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredUsage {
    cpu: DeclaredUsageRule,
    memory: DeclaredUsageRule,
    window: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct DeclaredUsageRule {
    container_query: String,
    node_query: String,
    resources: DeclaredMapping,
    container_label: String,
}

/// The chart adds rules of its own, so only what it has installed is the whole truth.
fn other_file(what: &str) -> anyhow::Error {
    anyhow!(
        "it is {what}; get the right file with `kubectl -n NAMESPACE get configmap prometheus-adapter -o yaml`, or with `helm template prometheus-community/prometheus-adapter -f values.yaml -s templates/configmap.yaml`"
    )
}

fn yaml<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    only_document(text).map_err(|problem| anyhow!(problem))
}

/// Go reads an empty string as no value.
fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

fn pattern(text: &str) -> anyhow::Result<Regex> {
    Regex::new(text).map_err(|_| anyhow!("{text:?} is no regular expression"))
}

impl Rules {
    /// Reads the adapter's file, or the ConfigMap that holds it.
    pub fn of_adapter(bytes: &[u8]) -> anyhow::Result<Self> {
        let text: String = decode_file(bytes).context("not UTF-8 or UTF-16 text")?;
        let outline: Value = yaml(&text)?;
        let is_values: bool = outline["rules"].is_object()
            || outline
                .as_object()
                .is_some_and(|keys| keys.keys().any(|key| key.starts_with("prometheus")));
        let file: AdapterFile = match (outline["kind"].as_str(), outline["data"].as_object()) {
            (None, _) if is_values => return Err(other_file("the values file of a Helm chart")),
            (None, _) => yaml(&text)?,
            (Some("ConfigMap"), Some(data)) => {
                let only = || data.iter().next().filter(|_| data.len() == 1);
                let (key, text) = data
                    .get_key_value("config.yaml")
                    .or_else(only)
                    .context("it has no key config.yaml")?;
                yaml(text.as_str().unwrap_or_default()).with_context(|| format!("data.{key}"))?
            }
            _ => {
                return Err(other_file(
                    "neither prometheus-adapter's file nor a ConfigMap that holds it",
                ));
            }
        };
        let mut rules = Self::default();
        for (api, list, declared) in [
            (Api::Custom, "rules", file.rules),
            (Api::External, "externalRules", file.external_rules),
        ] {
            for (position, rule) in declared.into_iter().flatten().enumerate() {
                let place: String = format!("{list}[{position}], for {}", rule.series_query.trim());
                rules.discovered.push(AdapterRule::new(api, rule).context(place)?);
            }
        }
        if let Some(DeclaredUsage { cpu, memory, window }) = file.resource_rules {
            let window: GoDuration = given(window)
                .map_or(Some(GoDuration(0)), |text| GoDuration::parse(&text))
                .context("resourceRules.window is no duration such as 5m")?;
            let (cpu, memory) = (UsageRule::new(cpu), UsageRule::new(memory));
            let both = [cpu.context("resourceRules.cpu")?, memory.context("resourceRules.memory")?];
            rules.usage = Some(UsageRules { rules: both, window });
        }
        ensure!(!rules.discovered.is_empty() || rules.usage.is_some(), "it has no rules");
        Ok(rules)
    }

    pub fn set_queries(
        &mut self,
        queries: Vec<DeclaredQuery>,
        cluster_label: Option<&str>,
    ) -> anyhow::Result<()> {
        for DeclaredQuery { name, query, scope } in queries {
            ensure!(
                is_path_segment(&name) && !name.contains(char::is_whitespace),
                "queries: {name:?} is no metric's name"
            );
            ensure!(
                self.queries.iter().all(|it| !it.name.eq_ignore_ascii_case(&name)),
                "queries: {name:?} appears twice"
            );
            ensure!(!query.trim().is_empty(), "queries: the query of {name:?} is empty");
            let is_fleet_wide: bool =
                match scope.map(|it| it.trim().to_ascii_lowercase()).as_deref() {
                    None | Some("member") => false,
                    Some("fleet") => true,
                    Some(other) => bail!(
                        "queries: the scope of {name:?} is {other:?}; expected member or fleet"
                    ),
                };
            let traits = Traits::of(&query, cluster_label);
            self.queries.push(NamedQuery { name, query, is_fleet_wide, traits });
        }
        Ok(())
    }

    /// Clients lower-case an external metric's name.
    pub fn named(&self, api: Api, metric: &str) -> Option<&NamedQuery> {
        let is_meant = |name: &str| {
            name == metric || api == Api::External && name.eq_ignore_ascii_case(metric)
        };
        self.queries.iter().find(|it| is_meant(&it.name))
    }

    pub fn serve(&self, api: Api) -> bool {
        match api {
            Api::Resource => self.usage.is_some(),
            _ => !self.queries.is_empty() || self.discovered.iter().any(|rule| rule.api == api),
        }
    }
}

impl AdapterRule {
    fn new(api: Api, declared: DeclaredRule) -> anyhow::Result<Self> {
        ensure!(!declared.series_query.trim().is_empty(), "seriesQuery is empty");
        let filter = |Filter { is, is_not }: Filter| match (given(is), given(is_not)) {
            (Some(text), None) => Ok((pattern(&text)?, true)),
            (None, Some(text)) => Ok((pattern(&text)?, false)),
            _ => bail!("each of seriesFilters needs either `is` or `isNot`"),
        };
        let (naming, resources) =
            (declared.name.unwrap_or_default(), declared.resources.unwrap_or_default());
        let name_pattern: Regex = pattern(given(naming.matches).as_deref().unwrap_or(".*"))?;
        let name_form: String = match (given(naming.r#as), name_pattern.captures_len() - 1) {
            (Some(form), _) => form,
            (None, groups @ (0 | 1)) => format!("${groups}"),
            (None, _) => bail!("name.matches has several groups, so it needs name.as"),
        };
        Ok(Self {
            api,
            series_query: declared.series_query,
            filters: declared
                .series_filters
                .into_iter()
                .flatten()
                .map(filter)
                .collect::<anyhow::Result<_>>()?,
            name_pattern,
            name_form,
            is_namespaced: api == Api::Custom || resources.namespaced != Some(false),
            mapping: Mapping::new(resources)?,
            template: Template::parse(&declared.metrics_query).context("metricsQuery")?,
        })
    }

    /// Whether some series could be served under that name.
    pub fn may_give(&self, metric: &str) -> bool {
        let head: &str = self.name_form.split('$').next().unwrap_or_default();
        match self.name_form.rsplit_once('$') {
            Some((_, last)) => matches_pattern(
                &format!("{head}*{}", last.split_once('}').unwrap_or_default().1),
                metric,
            ),
            None => head.eq_ignore_ascii_case(metric),
        }
    }

    /// The name under which a series is served; `None` if the rule is not for it.
    pub fn metric_name(&self, series: &str) -> Option<String> {
        let mut name = String::new();
        self.name_pattern.captures(series)?.expand(&self.name_form, &mut name);
        self.filters
            .iter()
            .all(|(filter, is_wanted)| filter.is_match(series) == *is_wanted)
            .then_some(name)
    }
}

impl UsageRule {
    fn new(declared: DeclaredUsageRule) -> anyhow::Result<Self> {
        ensure!(is_quotable(&declared.container_label), "containerLabel is no label's name");
        Ok(Self {
            container_query: Template::parse(&declared.container_query)
                .context("containerQuery")?,
            node_query: Template::parse(&declared.node_query).context("nodeQuery")?,
            container_label: declared.container_label,
            mapping: Mapping::new(declared.resources)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(fields: &str) -> anyhow::Result<Rules> {
        Rules::of_adapter(format!("rules: [{{seriesQuery: up, {fields}}}]").as_bytes())
    }

    #[test]
    fn series_are_named_as_the_adapter_names_them() {
        for (fields, expected) in [
            ("", Some("hits_total")),
            ("name: {matches: '', as: ''}, seriesFilters: []", Some("hits_total")),
            ("name: {matches: '^(.*)_total$'}", Some("hits")),
            ("name: {matches: 'its'}", Some("its")),
            (
                "name: {matches: '^(?P<stem>.*)_(total)', as: '${stem}_per_second'}",
                Some("hits_per_second"),
            ),
            ("name: {matches: _count}", None),
            ("seriesFilters: [{is: ^hits}, {isNot: _total$}]", None),
        ] {
            let rules = read(&format!("metricsQuery: q, {fields}")).unwrap();
            assert_eq!(
                rules.discovered[0].metric_name("hits_total").as_deref(),
                expected,
                "{fields}"
            );
        }
    }

    #[test]
    fn a_config_map_is_unwrapped() {
        let map = "kind: ConfigMap\nmetadata: {name: a}\ndata:\n  config.yaml: |\n    externalRules: [{seriesQuery: a, metricsQuery: b}]";
        let rules = Rules::of_adapter(map.as_bytes()).unwrap();
        assert_eq!(Api::ALL.map(|api| rules.serve(api)), [false, false, true]);
    }

    #[test]
    fn another_file_is_refused_with_the_command_for_the_right_one() {
        for text in [
            "rules: {default: false, custom: []}",
            "prometheus: {url: x}",
            "prometheus-adapter: {rules: {}}",
            "kind: Deployment",
        ] {
            let error = Rules::of_adapter(text.as_bytes()).err().unwrap().to_string();
            assert!(error.contains("get configmap prometheus-adapter"), "{error}");
        }
    }

    #[test]
    fn a_rule_may_give_only_names_of_its_form() {
        for (form, expected) in [
            ("$1", true),
            ("${1}_per_second", true),
            ("${1}_max", false),
            ("jobs", false),
            ("app_$1", false),
        ] {
            let rules = read(&format!("metricsQuery: q, name: {{as: '{form}'}}")).unwrap();
            assert_eq!(rules.discovered[0].may_give("hits_per_second"), expected, "{form}");
        }
    }

    #[test]
    fn a_bad_rule_is_named_with_its_cause() {
        for (fields, cause) in [
            ("metricsQuery: '<<.Series'", "metricsQuery: "),
            ("metricsQuery: q, name: {matches: '(a)(b)'}", "name.matches has several groups"),
            ("metricsQuery: q, name: {matches: '('}", "\"(\" is no regular expression"),
            ("metricsQuery: q, seriesFilters: [{is: a, isNot: b}]", "each of seriesFilters"),
            ("metricsQuery: q, resources: {template: '<<.Kind>>'}", "resources.template"),
        ] {
            let error = format!("{:#}", read(fields).err().unwrap());
            assert!(error.starts_with(&format!("rules[0], for up: {cause}")), "{error}");
        }
    }
}
