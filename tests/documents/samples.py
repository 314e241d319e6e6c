"""Small documents, and facts to hide in a large one."""

from pathlib import Path

ENCRYPTED = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"
SCAN = "q 90 0 0 90 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"

# A sentence, a question in other words, and what the answer has to hold.
FACTS = [
    ("The innkeeper's grey parrot was called Barnaby.", "What was the name of the innkeeper's parrot?", "barnaby"),
    ("Mina hid the spare key inside a blue teapot.", "Where did Mina hide the spare key?", "teapot"),
    ("Van Helsing paid 47 guineas for his telescope.", "How much did Van Helsing's telescope cost?", "47"),
    ("Lucy's favourite fruit was the pomegranate.", "Which fruit did Lucy like best?", "pomegranate"),
    ("Dr. Seward had learned to play the bassoon as a boy.", "What instrument could Dr. Seward play?", "bassoon"),
    ("The password of the harbour watch was 'marmalade'.", "What was the harbour watch's password?", "marmalade"),
    ("Jonathan's grandmother was born in Lisbon.", "Where was Jonathan's grandmother born?", "lisbon"),
    ("Quincey Morris owned a horse named Thunderclap.", "What was Quincey's horse called?", "thunderclap"),
    ("The castle's well is 312 feet deep.", "How deep is the well of the castle?", "312"),
    ("Renfield had once worked as a clockmaker.", "What did Renfield once work as?", "clockmaker"),
    ("Arthur painted his new boat bright orange.", "What colour is Arthur's boat?", "orange"),
    ("The Count was allergic to cinnamon.", "What gave the Count an allergy?", "cinnamon"),
    ("The captain kept his savings in a bank in Odessa.", "In which city were the captain's savings?", "odessa"),
    ("The asylum's cook, Mrs. Pennyfeather, baked on Fridays.", "Who was the cook at the asylum?", "pennyfeather"),
    ("Mr. Hawkins collected stamps from Madagascar.", "Where did the stamps of Mr. Hawkins come from?", "madagascar"),
    ("The lighthouse has 193 steps.", "How many steps are there in the lighthouse?", "193"),
    ("Sister Agatha grew turnips behind the hospital.", "What did Sister Agatha grow?", "turnips"),
    ("The coachman lost his left boot at a game of dominoes.", "At which game did the coachman lose a boot?", "domino"),
    ("Mr. Swales's wife had been a famous juggler.", "What was the wife of Mr. Swales famous as?", "juggl"),
    ("The safe in the study opens with the number 8841.", "Which number opens the safe?", "8841"),
]


def with_facts(book):
    """Each fact ends a paragraph, at even distances."""
    paragraphs = book.split("\n\n")
    for index, (fact, _, _) in enumerate(FACTS):
        paragraphs[(2 * index + 1) * len(paragraphs) // (2 * len(FACTS))] += f" {fact}"
    return "\n\n".join(paragraphs)


def write_pdf(path, *pages, trailer=""):
    """A page is a line of text, or `SCAN`."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    fonts = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    for page in pages:
        drawn = page if page == SCAN else f"BT /F 9 Tf 20 50 Td ({page}) Tj ET"
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 99] {fonts} /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF\n"
    Path(path).write_bytes((body + table + end).encode())
    return Path(path)


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
