//! Writes a list item by item, a bounded amount at a time.

use axum::response::Response;

use super::document::{json_to_yaml, respond};
use super::json::AppendJson;
use crate::model::protobuf::Append;
use crate::server::negotiate::Encoding;

/// A list that can write each of its items.
pub trait Items: Send + 'static {
    /// The JSON key of the array.
    const KEY: &'static str = "items";

    fn api_version(&self) -> &str;
    fn kind(&self) -> &str;
    fn count(&self) -> usize;
    /// Writes the members of one item's JSON object, without the braces.
    fn write_json(&self, position: usize, out: &mut Vec<u8>);
    /// Writes the fields of one item's message.
    fn write_protobuf(&self, position: usize, out: &mut Vec<u8>);
    /// Writes further members of the list's own JSON object, each after a comma.
    fn write_json_extras(&self, _out: &mut Vec<u8>) {}
}

pub fn write_json_type(out: &mut Vec<u8>, api_version: &str, kind: &str) {
    out.raw("\"kind\":").string(kind).raw(",\"apiVersion\":").string(api_version);
}

/// The first item as an object of its own.
pub fn single(items: &impl Items, kind: &str, encoding: Encoding) -> Response {
    let (mut body, mut message): (Vec<u8>, Vec<u8>) = Default::default();
    if encoding == Encoding::Protobuf {
        items.write_protobuf(0, &mut message);
        body.envelope_head(items.api_version(), kind, message.len());
        body.extend(message);
    } else {
        write_json_type(body.raw("{"), items.api_version(), kind);
        items.write_json(0, body.raw(","));
        body.raw("}\n");
    }
    respond(
        encoding.media_type(),
        if encoding == Encoding::Yaml { json_to_yaml(&body).into_bytes() } else { body },
    )
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Head,
    /// A protobuf body states its length first, so a long list is measured before it is written.
    Measuring {
        next: usize,
        length: usize,
    },
    Item(usize),
    Done,
}

pub struct ListWriter<T> {
    pub items: T,
    pub encoding: Encoding,
    stage: Writing,
}

/// An empty `ListMeta`, as field 1.
const PROTOBUF_LIST_META: [u8; 2] = [1 << 3 | 2, 0];

impl<T: Items> ListWriter<T> {
    pub fn new(items: T, encoding: Encoding) -> Self {
        Self { items, encoding, stage: Writing::Head }
    }

    /// Does about `budget` bytes' worth of work, and returns whether the list is complete.
    pub fn write_some(&mut self, out: &mut Vec<u8>, budget: usize) -> bool {
        let count: usize = self.items.count();
        while out.len() < budget && self.stage != Writing::Done {
            self.stage = match self.stage {
                Writing::Head if self.encoding == Encoding::Protobuf => {
                    Writing::Measuring { next: 0, length: PROTOBUF_LIST_META.len() }
                }
                Writing::Head => {
                    self.write_text_head(out);
                    Writing::Item(0)
                }
                Writing::Measuring { next: first, length } => {
                    let mut next: usize = first;
                    while next < count && out.len() < budget {
                        self.write_item(next, out);
                        next += 1;
                    }
                    let length: usize = length + out.len();
                    // A short list is complete by now, and only needs its head put in front.
                    let is_whole: bool = first == 0 && next == count;
                    out.truncate(if is_whole { out.len() } else { 0 });
                    if next < count {
                        self.stage = Writing::Measuring { next, length };
                        return false;
                    }
                    let mut head: Vec<u8> = Vec::with_capacity(96);
                    head.envelope_head(self.items.api_version(), self.items.kind(), length);
                    head.extend(PROTOBUF_LIST_META);
                    out.splice(..0, head);
                    if is_whole { Writing::Done } else { Writing::Item(0) }
                }
                Writing::Item(position) if position < count => {
                    self.write_item(position, out);
                    Writing::Item(position + 1)
                }
                Writing::Item(_) | Writing::Done => {
                    out.raw(if self.encoding == Encoding::Json { "]}\n" } else { "" });
                    Writing::Done
                }
            };
        }
        self.stage == Writing::Done
    }

    fn write_text_head(&self, out: &mut Vec<u8>) {
        write_json_type(out.raw("{"), self.items.api_version(), self.items.kind());
        self.items.write_json_extras(out.raw(",\"metadata\":{}"));
        if self.encoding == Encoding::Json {
            out.raw(",").string(T::KEY).raw(":[");
        } else {
            *out = json_to_yaml(out.raw("}")).into_bytes();
            out.raw(T::KEY).raw(if self.items.count() == 0 { ": []\n" } else { ":\n" });
        }
    }

    fn write_item(&self, position: usize, out: &mut Vec<u8>) {
        match self.encoding {
            Encoding::Protobuf => {
                out.message_field(2, |item| self.items.write_protobuf(position, item))
            }
            Encoding::Json => {
                self.items.write_json(position, out.raw(if position == 0 { "{" } else { ",{" }));
                out.raw("}");
            }
            Encoding::Yaml => {
                let mut json: Vec<u8> = b"[{".to_vec();
                self.items.write_json(position, &mut json);
                out.raw(&json_to_yaml(json.raw("}]")));
            }
        }
    }
}
