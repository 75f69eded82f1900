//! The answer to `groupBy`.

use super::list::Items;
use crate::query::merge::groups::Groups;

impl Items for Groups {
    fn api_version(&self) -> &str {
        "fleet-metrics/v1"
    }

    fn kind(&self) -> &str {
        "UsageGroupList"
    }

    fn count(&self) -> usize {
        self.count()
    }

    fn write_json(&self, position: usize, out: &mut Vec<u8>) {
        let object: Vec<u8> = serde_json::to_vec(&self.get(position)).unwrap_or_default();
        if let [b'{', members @ .., b'}'] = &object[..] {
            out.extend_from_slice(members);
        }
    }

    fn write_protobuf(&self, _: usize, _: &mut Vec<u8>) {}
}
