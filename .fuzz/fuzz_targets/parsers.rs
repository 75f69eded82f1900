//! Feeds every parser that this project wrote. The first byte picks which.
#![no_main]

use fleet_metrics::source::api::decode::{usage::UsageDecoder, values};
use fleet_metrics::checkpoint::format::Snapshot;
use fleet_metrics::agent::allowlist::Allowlist;
use fleet_metrics::source::prometheus::analysis::{parse, selectors};
use fleet_metrics::source::prometheus::promql::{Matchers, outside_strings};
use fleet_metrics::source::prometheus::template::{Arguments, Template};
use fleet_metrics::source::prometheus::{reply, rewrite::for_member, rules::Rules};
use fleet_metrics::source::scrape::{endpoint::redirected, families::Families, kubelet::KubeletSample};
use fleet_metrics::model::duration::GoDuration;
use fleet_metrics::model::field_selector::FieldSelector;
use fleet_metrics::model::protobuf::Append;
use fleet_metrics::model::quantity::Quantity;
use fleet_metrics::model::query::Kind;
use fleet_metrics::model::selector::Selector;
use fleet_metrics::server::negotiate::read_clause;
use fleet_metrics::server::request::RequestInfo;

fn usage(kind: Kind, body: &[u8], is_protobuf: bool) {
    let Ok((set, _)) = UsageDecoder::new(kind).decode(body, is_protobuf) else { return };
    for sample in (0..set.count() as u32).map(|position| set.sample(position)) {
        assert!(sample.parts(kind).all(|part| str::from_utf8(part.name_utf8).is_ok()));
        for (resource, amount) in sample.parts(kind).flat_map(|part| part.usage_utf8()) {
            assert!(str::from_utf8(resource).is_ok() && str::from_utf8(amount).unwrap().parse::<Quantity>().is_ok());
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, bytes @ ..] = data else { return };
    let text: &str = &String::from_utf8_lossy(bytes);
    let kind: Kind = if choice & 0x80 == 0 { Kind::Pod } else { Kind::Node };
    match choice % 32 {
        0 => text.parse::<Quantity>().into_iter().for_each(|parsed| {
            assert_eq!(parsed.to_string().parse::<Quantity>().unwrap().nanos(), parsed.nanos());
        }),
        1 => text.parse::<Selector>().into_iter().for_each(|parsed| {
            assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }),
        2 => GoDuration::parse(text).into_iter().for_each(|parsed| {
            assert_eq!(GoDuration::parse(&parsed.to_string()), Some(parsed));
        }),
        3 => drop(text.parse::<FieldSelector>()),
        4 => drop(read_clause(text)),
        5 => drop(format!("/apis/g/v/{text}").parse().map(|uri| RequestInfo::parse(&Default::default(), &uri))),
        6 => drop((values::custom(bytes), values::external(bytes))),
        7 => usage(kind, bytes, false),
        8 => usage(kind, bytes, true),
        9 => {
            let mut body: Vec<u8> = Vec::new();
            body.envelope_head("v1", kind.metrics_kind(), bytes.len());
            usage(kind, &[&body, bytes].concat(), true);
        }
        10 => {
            // Two scrapes, split at a form feed.
            let (before, after) = text.split_once('\x0c').unwrap_or((text, text));
            if let [Ok(before), Ok(after)] = [before, after].map(|text| Families::read(text, &|_| true)) {
                after.names().for_each(|name| _ = after.value(name, &Selector::default(), Some((&before, 1.0))));
            }
        }
        11 => drop(KubeletSample::read(text).map(|sample| sample.usage("", "", |_| true).is_some())),
        12 | 13 => {
            let (mut body, version): (Vec<u8>, &str) = (Vec::new(), ["a/v1beta1", "a/v1beta2"][usize::from(choice % 2)]);
            body.envelope_head(version, "MetricValueList", bytes.len());
            drop(values::custom_protobuf(&[&body, bytes].concat()));
        }
        14 => drop((reply::vector(bytes, Some("cluster"), "namespace"), reply::shapes(bytes, None))),
        15 => {
            // A template and a selector, split at a form feed. Only the selector has a Q.
            let (template, selector) = text.split_once('\x0c').unwrap_or((text, "k=Q"));
            let (Ok(parsed), Ok(selector)) = (Template::parse(template), selector.parse::<Selector>()) else { return };
            let Ok(Some(matchers)) = Matchers::of(&selector, |_| true) else { return };
            parsed.sharing(&["pod"], &["pod"], Some("cluster"));
            let rendered = parsed.render(&Arguments { series: "a.b", matchers: &matchers, group_by: &["pod"] });
            let is_traceable: bool = !template.contains(['Q', '%']) && selector.tests().all(|(key, _)| !key.contains('Q'));
            assert!(!is_traceable || !outside_strings(&rendered.unwrap_or_default()).contains('Q'));
        }
        23 => for_member(text, "cluster", "a\"}").into_iter().filter_map(|it| parse(&it)).for_each(|query| {
            let limited = selectors(&query).into_iter().filter(|it| it.matchers.find_matchers("cluster").iter().any(|it| it.value == "a\"}"));
            assert_eq!(limited.count(), selectors(&parse(text).unwrap()).len());
        }),
        16 => drop(Rules::of_adapter(bytes)),
        17 => {
            let proxy: &str = "/api/v1/namespaces/n/pods/p:80/proxy";
            let followed: Option<String> = redirected(&format!("{proxy}/metrics"), text);
            assert!(followed.is_none_or(|path| path.starts_with(proxy) && !path.contains("/../")));
        }
        18 => {
            // Whatever follows these, an agent relays nothing that leaves them.
            for start in ["/api/v1/namespaces/", "/apis/metrics.k8s.io/"] {
                let Ok(uri) = format!("{start}{text}").parse() else { return };
                if Allowlist::default().check(&Default::default(), &uri).is_ok() {
                    let path: String = uri.path().to_lowercase();
                    assert!(!path.contains("/../") && !path.contains("%2f") && !path.contains("%25"));
                    assert!(start.contains("metrics") || path.trim_end_matches('/').split('/').count() <= 6);
                }
            }
        }
        19 => drop(fleet_metrics::client::kubeconfig::parse(bytes)),
        20 => text.parse::<Quantity>().into_iter().filter(|_| !text.starts_with(['+', '-'])).for_each(|parsed| {
            // A sign leads past the shortcut for plain counts.
            assert!(format!("+{text}").parse::<Quantity>().ok().is_none_or(|long| long.nanos() == parsed.nanos()));
        }),
        21 => drop(Snapshot::decode(bytes, 0)),
        22 => Snapshot::from_json(bytes, 0).into_iter().for_each(|mut read| {
            assert!(Snapshot::decode(&read.encode().unwrap(), 0).is_ok());
        }),
        _ => {}
    }
});
