import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;

/** Prints, as CSV, the open reading frames on both strands of each sequence in a FASTA file. */
public class FindOrfs {
    static final int FEWEST_CODONS = 100;
    static final List<String> STOPS = Arrays.asList("TAA", "TAG", "TGA");

    public static void main(String[] args) throws IOException {
        String text = "\n" + String.join("\n", Files.readAllLines(Paths.get(args[0])));
        String[] records = text.split("\n>");
        System.out.println("sequence,strand,start,end,codons");
        for (int i = 1; i < records.length; i++) {
            String[] parts = (records[i] + "\n").split("\n", 2);
            String name = '"' + parts[0].split("\\s")[0].replace("\"", "\"\"") + '"';
            String bases = parts[1].replaceAll("\\s", "").toUpperCase(Locale.ROOT);
            scan(name, '+', bases);
            scan(name, '-', reverseComplement(bases));
        }
    }

    /** Positions count from 1 along the forward strand, and include the stop codon. */
    static void scan(String name, char strand, String bases) {
        for (int frame = 0; frame < 3; frame++) {
            int start = -1;
            for (int at = frame; at + 3 <= bases.length(); at += 3) {
                String codon = bases.substring(at, at + 3);
                if (start < 0 && codon.equals("ATG")) {
                    start = at;
                } else if (start >= 0 && STOPS.contains(codon)) {
                    int codons = (at - start) / 3;
                    int first = strand == '+' ? start + 1 : bases.length() - at - 2;
                    if (codons >= FEWEST_CODONS) {
                        System.out.printf(Locale.ROOT, "%s,%c,%d,%d,%d%n",
                                name, strand, first, first + 3 * codons + 2, codons);
                    }
                    start = -1;
                }
            }
        }
    }

    static String reverseComplement(String bases) {
        StringBuilder other = new StringBuilder(bases.length());
        for (int at = bases.length() - 1; at >= 0; at--) {
            other.append("NTGCA".charAt("ACGT".indexOf(bases.charAt(at)) + 1));
        }
        return other.toString();
    }
}
