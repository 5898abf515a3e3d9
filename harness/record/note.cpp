#include "record/note.hpp"

#include <algorithm>
#include <tuple>

#include "record/digest.hpp"
#include "record/record.hpp"

namespace nearlight::records {
namespace {

namespace fs = std::filesystem;

std::string name_prefix(const std::string& run) { return "note-" + abbreviated(run) + "-"; }

}  // namespace

Note note_from(const Json& document) {
  require_known_version(document);
  if (digest_of(document.at("note")) != document.text("digest"))
    throw InvalidArgument("the note no longer matches its digest");
  Note note{.run = document.text("note.run"),
            .kind = document.text("note.kind"),
            .text = document.text_or("note.text"),
            .by = document.text_or("note.by"),
            .evidence = document.text_or("note.evidence"),
            .date = document.text("note.date")};
  if (note.kind != kRevoked && std::ranges::find(kAttestations, note.kind) == kAttestations.end())
    throw InvalidArgument("note.kind is '" + note.kind + "', which is no kind of note");
  return note;
}

Json to_json(const Note& note) {
  const Json body = Json::object({{"run", note.run},
                                  {"kind", note.kind},
                                  {"text", unless_empty(note.text)},
                                  {"by", unless_empty(note.by)},
                                  {"evidence", unless_empty(note.evidence)},
                                  {"date", note.date}});
  return Json::object({{"format", kNoteFormat},
                       {"format_version", kFormatVersion},
                       {"digest", digest_of(body)},
                       {"note", body}});
}

std::string file_name_of(const Note& note) {
  return name_prefix(note.run) + note.kind + "-" + abbreviated(to_json(note).text("digest")) + ".json";
}

void put_in_order(std::vector<Note>& notes) {
  std::ranges::sort(notes, {}, [](const Note& note) {
    return std::tie(note.date, note.kind, note.text, note.by, note.evidence);
  });
  notes.erase(std::unique(notes.begin(), notes.end()), notes.end());
}

std::vector<Note> notes_beside(const fs::path& record, const std::string& run,
                               std::vector<std::string>& skipped) {
  std::vector<Note> notes;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(fs::absolute(record).parent_path(), ignored)) {
    const fs::path path = record.parent_path() / entry.path().filename();
    if (!path.filename().string().starts_with(name_prefix(run)) || !entry.is_regular_file(ignored)) continue;
    try {
      Note note = naming(path, [&] { return note_from(parse_json(read_text(path))); });
      if (note.run == run) notes.push_back(std::move(note));
    } catch (const InvalidArgument& error) {
      skipped.emplace_back(error.what());
    }
  }
  put_in_order(notes);
  return notes;
}

}  // namespace nearlight::records
